"""Recent updates, kept so that they can be judged again and taken back."""

from collections import deque
from dataclasses import dataclass, field

import torch
from torch import Tensor

from flwr_sepal.search.probes import Probes
from flwr_sepal.search.shifts import Family, Shift
from flwr_sepal.weights import Weights


@dataclass(eq=False)
class Entry:
    """One update: its change to the parameters, and what was measured on it."""

    node: int
    round: int
    change: Tensor
    lean: Tensor
    shifts: list[Shift]
    share: float = 0.0
    """How much of the change is in the global model."""

    def strength(self, family: Family) -> float:
        """Return the gain of the best trigger found: how far this update moves anything at all."""
        gains = [shift.gain for shift in self.shifts if shift.family.targeted == family.targeted]
        return max([family.floor, *gains])


@dataclass(eq=False)
class Page:
    """One round: the model that its updates are compared with, the probes, and the updates."""

    number: int
    reference: Weights
    probes: Probes
    entries: list[Entry] = field(default_factory=list)

    @property
    def bytes(self) -> int:
        tensors = [*self.reference.values(), self.probes.blobs, self.probes.lookalikes.images]
        for entry in self.entries:
            tensors += [entry.change, *(shift.pattern for shift in entry.shifts)]
        return sum(tensor.nbytes for tensor in tensors)


def contribution(entries: list[Entry], like: Tensor) -> Tensor:
    """Return what the entries add to the global model's parameters."""
    total = torch.zeros_like(like)
    for entry in entries:
        total.add_(entry.change, alpha=entry.share)
    return total


class Ledger:
    """The latest pages that fit a number of rounds and of bytes. The newest always stays."""

    def __init__(self, rounds: int, budget: int) -> None:
        self._pages: deque[Page] = deque(maxlen=rounds)
        self._budget = budget

    @property
    def pages(self) -> list[Page]:
        return list(self._pages)

    @property
    def entries(self) -> list[Entry]:
        return [entry for page in self._pages for entry in page.entries]

    def add(self, page: Page) -> None:
        self._pages.append(page)
        while len(self._pages) > 1 and sum(each.bytes for each in self._pages) > self._budget:
            self._pages.popleft()
