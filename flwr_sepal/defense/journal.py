"""A bounded memory of past rounds, from which a report can be written."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from flwr_sepal.defense import Removed
from flwr_sepal.defense.records import RoundRecord
from flwr_sepal.nn.weights import Weights
from flwr_sepal.store.files import picture_name

_ROUNDS, _PICTURES = 500, 64


@dataclass(frozen=True)
class Repaired:
    """The aggregate of one round, and what purification made of it."""

    number: int
    before: Weights
    after: Weights
    removed: Sequence[Removed]


@dataclass
class Journal:
    """The latest rounds' records, the latest pictures that they name, and the global model."""

    rows: deque[dict[str, Any]] = field(default_factory=lambda: deque(maxlen=_ROUNDS))
    pictures: dict[str, bytes] = field(default_factory=dict)
    model: Weights | None = None
    latest_repair: Repaired | None = None

    def add(self, record: RoundRecord, model: Weights) -> None:
        self.rows.append(record.to_json(self._keep))
        self.model = model

    def _keep(self, png: bytes) -> str:
        name = picture_name(png)
        self.pictures[name] = self.pictures.pop(name, png)
        if len(self.pictures) > _PICTURES:
            del self.pictures[next(iter(self.pictures))]
        return name
