"""What a defense is given, and what it hands back. Nothing here knows of Flower."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any, ClassVar, Protocol, Self, get_type_hints

import torch
from pydantic import ConfigDict, TypeAdapter
from torch import Tensor

from flwr_sepal.errors import SetupError
from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.images import Examples, Stamper
from flwr_sepal.nn.weights import Weights, flatten, parameter_keys
from flwr_sepal.options import Options
from flwr_sepal.repair.retraction import Account

Evidence = Mapping[str, float | int | str | list[float] | list[int] | list[str]]
"""Measurements behind a decision, under literal keys such as ``clip-bound``."""


@dataclass(frozen=True)
class Workbench:
    """All that a defense has on the server: a model to load weights into, and maybe clean data."""

    classifier: Classifier
    clean_data: Examples | None = None

    @cached_property
    def parameter_keys(self) -> list[str]:
        return parameter_keys(self.classifier.model)

    @cached_property
    def output_keys(self) -> list[str]:
        """The weight and bias of the model's last layer."""
        layer = self.parameter_keys[-1].rpartition(".")[0]
        return [key for key in self.parameter_keys if key.rpartition(".")[0] == layer]

    def require_clean_data(self, defense: str) -> Examples:
        if self.clean_data is None or len(self.clean_data) < 2:
            raise SetupError(
                f"{defense} needs labelled clean images at the server; "
                "pass clean_data=(images, labels), or set clean-size in the app"
            )
        return self.clean_data


@dataclass(frozen=True)
class Update:
    """A reply that passed screening: a node's model, and the example count that it counts for.

    Under a `BoundedDefense`, `shortened` is the share of the sent change's length that is left.
    """

    node: int
    weights: Weights
    examples: float
    shortened: float = 1.0


class Federation(Protocol):
    """The connected nodes, for a defense that consults them."""

    def nodes(self) -> list[int]: ...

    def ask(
        self, action: str, models: Mapping[int, Mapping[str, Weights]]
    ) -> dict[int, dict[str, object]]:
        """Send named models to each node's query handler, and return the metrics of each reply."""


@dataclass(frozen=True)
class Round:
    """The global model that went out, and the updates that came back.

    `account` holds what each node has put into the model; in `purify`, this round's updates too.
    Unless `enforced`, verdicts and repairs are only reported, and retractions are undone.
    """

    number: int
    model: Weights
    updates: Sequence[Update]
    bench: Workbench
    federation: Federation | None = None
    account: Account = field(default_factory=lambda: Account({}, 0))
    enforced: bool = True

    def change(self, weights: Weights, keys: Sequence[str] | None = None) -> Tensor:
        """Return how far a model's parameters lie from the global model's, as one vector."""
        keys = keys or self.bench.parameter_keys
        return flatten(weights, keys).float().sub_(flatten(self.model, keys).float())

    @cached_property
    def changes(self) -> Tensor:
        """One row of `change` for each update."""
        size = sum(self.model[key].numel() for key in self.bench.parameter_keys)
        rows = torch.empty(len(self.updates), size)
        for row, update in zip(rows, self.updates, strict=True):
            row.copy_(self.change(update.weights))
        return rows


class VerdictKind(StrEnum):
    """What became of a sampled node's update."""

    ACCEPTED = "accepted"
    SUSPECTED = "suspected"
    """Accepted, but under suspicion."""
    EXCLUDED = "excluded"
    """Left out by the defense's judgement."""
    BANNED = "banned"
    """Left out by the operator's order."""
    IDLE = "idle"
    """The node returned the model unchanged, or nearly so."""
    SABOTAGE = "sabotage"
    """Well formed, but not what training produces."""
    MALFORMED = "malformed"
    """The reply failed screening."""
    ABSENT = "absent"
    """The node did not reply, or reported an error."""


@dataclass(frozen=True)
class Verdict:
    """The decision on one update.

    `weight` replaces the example count that the node claimed, and `scale` multiplies the change
    in its parameters. `trigger` is a picture (channels, height, width) of what was recovered.
    `kind` says more than `accepted`; left unset, it is accepted or excluded.
    """

    accepted: bool = True
    reason: str = ""
    score: float | None = None
    target: int | None = None
    trigger: Tensor | None = None
    weight: float | None = None
    scale: float = 1.0
    evidence: Evidence = field(default_factory=dict)
    kind: VerdictKind = VerdictKind.ACCEPTED

    def __post_init__(self) -> None:
        admits = self.kind in (VerdictKind.ACCEPTED, VerdictKind.SUSPECTED)
        if self.accepted and not admits:
            raise ValueError(f"a verdict of kind '{self.kind}' needs accepted=False")
        if admits and not self.accepted:
            object.__setattr__(self, "kind", VerdictKind.EXCLUDED)

    @classmethod
    def unless(cls, failed: bool, reason: str, **details: Any) -> Self:
        """Accept the update unless it failed a test, for the reason given."""
        return cls(not failed, reason if failed else "", **details)


@dataclass(frozen=True)
class Removed:
    """A recovered trigger that a repair was aimed at."""

    target: int | None
    picture: Tensor
    stamp: Stamper


class ModelStatus(StrEnum):
    """What a defense found in the round's new global model."""

    BACKDOOR_FOUND = "backdoor found"
    BACKDOOR_REMOVED = "backdoor removed"
    NONE_FOUND = "none found"
    NOT_EXAMINED = "not examined"


@dataclass(frozen=True)
class Repair:
    """The new global model after purification, or None to refuse the round's aggregate."""

    weights: Weights | None
    evidence: Evidence = field(default_factory=dict)
    removed: Sequence[Removed] = ()
    model: ModelStatus = ModelStatus.NOT_EXAMINED


class Defense(Options):
    """The base of every defense. By itself it accepts everything and changes nothing.

    Fields are the defense's settings, and private attributes its memory. torch's random state is
    seeded from the server's secret around each call, so methods may draw from it freely.
    """

    rebuilt: ClassVar[tuple[str, ...]] = ()
    """Private attributes that a resumed run sets up afresh. All others go into checkpoints, so
    they must be tensors, numbers, text, or lists, dicts and dataclasses of those."""

    @property
    def needs_updates(self) -> bool:
        """False if it reads only the aggregate, as privacy mechanisms require."""
        return type(self) is not Defense

    @property
    def sends_data(self) -> bool:
        """Whether `surrogate` ever returns something."""
        return False

    def false_alarms(self) -> tuple[int, int] | None:
        """Return in how many federations without attackers it was measured to exclude an honest
        node, and how many were tried; or None if that was not measured. Reports show it."""
        return None

    @property
    def retracts(self) -> bool:
        """Whether `Round.account` must hold recent updates one by one, and not only their sums."""
        return False

    def state(self) -> dict[str, Any]:
        """Return the defense's memory."""
        kept = (name for name in self.__private_attributes__ if name not in self.rebuilt)
        return {name: getattr(self, name) for name in kept}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Take back, after `prepare`, a `state` whose dataclasses have become dicts.

        What it lacks stays as `prepare` left it. To read an older layout, override this and pass
        the converted state on.
        """
        types, config = get_type_hints(type(self)), ConfigDict(arbitrary_types_allowed=True)
        for name in (self.__private_attributes__.keys() & state.keys()) - set(self.rebuilt):
            adapter: TypeAdapter[Any] = TypeAdapter(tuple[types[name]], config=config)  # type: ignore[valid-type]
            setattr(self, name, adapter.validate_python((state[name],))[0])

    def prepare(self, bench: Workbench) -> None:
        """Get ready before round 1, or raise `SetupError` if this defense cannot work here."""

    def pardon(self, node: int) -> None:
        """Forget the evidence against a node, so that only new evidence can exclude it again."""

    def surrogate(self) -> Examples | None:
        """Return data that every node should receive and train on."""
        return None

    def preferences(self, nodes: Sequence[int]) -> list[float] | None:
        """Return each node's relative chance of being sampled, or None to leave sampling alone."""
        return None

    def judge(self, round: Round) -> list[Verdict]:
        """Return a verdict for each update, in their order."""
        return [Verdict() for _ in round.updates]

    def purify(self, round: Round, aggregate: Weights) -> Repair:
        """Turn the aggregate of the accepted updates into the new global model."""
        return Repair(aggregate)
