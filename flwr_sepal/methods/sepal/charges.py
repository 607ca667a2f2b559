"""A recovered trigger as an accusation."""

import math
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from flwr_sepal.methods.sepal import suspicion
from flwr_sepal.methods.sepal.ledger import Key
from flwr_sepal.methods.sepal.suspicion import Testimony
from flwr_sepal.triggers.shifts import Shift

_PURITY = 2.2  # an update that moves other classes nearly as far is only noisy
_FORGIVEN, _ENOUGH = 0.55, 0.75  # of each score, and of what a node's scores leave over


class Ground(StrEnum):
    """Where a trigger was first seen."""

    UPDATE = "one update"
    GROUP = "a group of updates"
    DRIFT = "what the global model was acquiring"
    BLOCK = "a block to which an update reacted"


class Reaction(NamedTuple):
    """How many logits more a trigger moves one update than its round's global model."""

    gain: float
    """Toward the trigger's target."""
    stray: float
    """Toward or away from a typical other class."""
    richness: float
    """How rich the node seems in the target class."""
    inflated: bool = False
    """As in `Entry`."""
    habit: float = math.nan
    """How rich the node seemed before, if it is known."""


@dataclass(eq=False)
class Charge:
    """A trigger, and the reactions of the updates that it has been replayed on."""

    shift: Shift
    ground: Ground
    sources: list[Key]
    """The updates in which it was found. They react whatever it is."""
    since: int = 0
    """The first round of its trial. Earlier updates are judged by it, but are no evidence."""
    usual_gain: float = 4.0
    """What the search achieved on ordinary features at that time."""
    reactions: dict[Key, Reaction] = field(default_factory=dict)
    suspicion: float = -math.inf
    """Above zero for a trigger."""
    peak: float = 0.0
    """The highest suspicion since it began to stand."""
    bar: float = math.inf
    """The gain at which it rejects an update."""

    def __str__(self) -> str:
        target = self.shift.target
        aim = "that moves each class its own way" if target is None else f"for class {target}"
        return f"a trigger {aim}, first seen in {self.ground}"

    def weigh(self, excused: Container[Key] = ()) -> float:
        """Set `bar` and `suspicion`, and return the latter. `excused` updates are no evidence."""
        keys = [key for key in self.reactions if key[0] >= self.since and key not in excused]
        self.suspicion = suspicion.NONE
        if not keys:
            return self.suspicion
        everyone = self._testimony(keys)
        found_in = np.array([key in self.sources for key in keys])
        others, sources, lone = everyone[~found_in], everyone[found_in], suspicion.NONE
        if self.shift.target is None:
            shared, share = suspicion.classwise(others), 0.55
        else:
            traits = everyone.ordinariness, self.shift.concentration
            shared, share = suspicion.shared(others, *traits, self.shift.is_block), 0.25
            if self.ground is Ground.UPDATE:
                lone = suspicion.lone(sources, *traits, self.usual_gain)
        self.suspicion = max(shared, lone)
        if self.suspicion > suspicion.NONE:
            corroborated = shared >= min(0.0, lone)
            typical = np.median(others.witnesses.gains) if corroborated else 2 * sources.gains[0]
            self.bar = float(max(share * typical, 3 * np.median(everyone.strays)))
        return self.suspicion

    def is_hopeless(self) -> bool:
        """Tell, after its first round's replay, whether a lead is not worth any more."""
        concentration = None if self.shift.target is None else self.shift.concentration
        return suspicion.hopeless(self._testimony(list(self.reactions)), concentration)

    def _testimony(self, keys: Sequence[Key]) -> Testimony:
        numbers = {node: number for number, (_, node) in enumerate(keys)}  # ids may not fit int64
        rows = np.array([(key[0], numbers[key[1]], *self.reactions[key]) for key in keys])
        return Testimony(*rows.T)

    def score(self, key: Key) -> float:
        """Return an update's gain over the bar."""
        return self.reactions[key].gain / self.bar if key in self.reactions else 0.0

    def rejects(self, key: Key) -> bool:
        if self.score(key) < 1:
            return False
        gain, stray, *_ = self.reactions[key]
        return gain >= _PURITY * stray

    def is_fickle(self) -> bool:
        """Tell whether it often rejects nodes whose previous update it had cleared.

        Honest nodes never start to teach a trigger, but any may teach an ordinary feature.
        A round in which it rejects nobody clears nobody, since an attack may begin late.
        """
        active = {key[0] for key in self.reactions if self.rejects(key)}
        cleared: dict[int, bool] = {}
        turns = []
        for key in sorted(self.reactions):
            if cleared.get(key[1]) and key[0] > self.since:
                turns.append(self.rejects(key))
            cleared[key[1]] = key[0] in active and self.score(key) < _FORGIVEN
        return sum(turns) >= max(4, 0.3 * len(turns))

    def guilty(self) -> dict[int, int]:
        """Return the nodes with one plain reaction or several faint ones in a row, each with the
        last round that shows it."""
        evidence: dict[int, float] = defaultdict(float)
        found = {}
        for key in sorted(self.reactions):
            number, node = key
            score = self.score(key) if self.rejects(key) else min(1.0, self.score(key))
            evidence[node] = max(0.0, evidence[node] + score - _FORGIVEN)
            if evidence[node] >= _ENOUGH and score > _FORGIVEN:
                found[node] = number
        return found
