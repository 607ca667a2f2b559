"""A recovered trigger as an accusation, and the tests that tell it from an ordinary feature."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from statistics import median

import torch

from flwr_sepal.judging.ledger import Entry
from flwr_sepal.judging.shapes import PATCH_CONCENTRATION, is_patch
from flwr_sepal.search.shifts import BROAD, CLASSWISE, FINE, Family, Shift

_CLASSWISE_PATCH = 0.5  # classwise patterns have no target to lean toward, so they must be compact
_LIKENESS = {FINE: 0.55, CLASSWISE: 0.5}
# From random weights everyone learns the same ordinary features, and they look shared.
_FIRST_SHARED_ROUND = {FINE: 3, CLASSWISE: 2}


class Ground(StrEnum):
    """Why a trigger was suspected."""

    PATCH = "a small patch in one update"
    SHARED = "the same pattern in several nodes' updates"
    OVERSIZED = "a pattern in an oversized update"
    OPENING = "a block that stood out in round 1"
    DRIFT = "a pattern that the global model was acquiring"


@dataclass(eq=False)
class Charge:
    """A trigger, and its gain on each update that it has been replayed on."""

    shift: Shift
    ground: Ground
    gains: dict[Entry, float] = field(default_factory=dict)
    patch: bool = False

    def __str__(self) -> str:
        target = self.shift.target
        aim = "that moves each class its own way" if target is None else f"for class {target}"
        return f"a trigger {aim}, first seen as {self.ground}"

    def score(self, entry: Entry) -> float:
        """Return this trigger's gain on an update, over the best gain found in that update."""
        return self.gains.get(entry, 0.0) / entry.strength(self.shift.family)

    def reaches(self, entry: Entry, share: float) -> bool:
        """Tell whether an update's score is at least a share of what makes it a witness.

        Honest updates barely react to a patch, or in round 1 to a block, so those bars are lower.
        """
        sharp = self.patch or (self.ground is Ground.OPENING and entry.round == 1)
        bar = 0.35 if sharp else 0.5 if self.shift.family is FINE else 0.65
        return self.score(entry) >= share * bar

    def convicts(self, entry: Entry) -> bool:
        return self._admits(entry) and self.reaches(entry, 0.8)

    def _admits(self, entry: Entry) -> bool:
        return entry.round > 1 or self.patch or self.ground is Ground.OPENING

    def holds(self, leeway: float = 1.0) -> bool:
        """Tell whether the updates that react to the trigger look like attackers' updates.

        An ordinary feature of a class shows in nodes that are rich in that class. They favour the
        class without the trigger too, and the other nodes react a little as well. `leeway` widens
        the limits on both.
        """
        heard = [entry for entry in self.gains if self._admits(entry)]
        witnesses = sorted((e for e in heard if self.reaches(e, 1)), key=self.gains.__getitem__)
        if not witnesses:
            return False
        target = self.shift.target
        leans = [0 if target is None else float(e.lean[target]) / self.gains[e] for e in witnesses]
        others = [self.score(entry) for entry in heard if not self.reaches(entry, 1)] or [0.0]
        lean, bystanders = median(leans) / leeway, median(others) / leeway
        several = len(witnesses) >= 3 and len({entry.node for entry in witnesses}) >= 2
        if self.patch:
            # A model that is slow to learn a patch first just favours the class, so only the
            # strongest witnesses count. The more compact the patch, the less bystanders matter.
            allowed = 0.04 + 1.5 * (self.shift.concentration - PATCH_CONCENTRATION)
            return median(leans[-3:]) / leeway <= 0.25 and bystanders <= allowed
        if self.ground in (Ground.DRIFT, Ground.OPENING):
            # These stood out among the classes, and the bystanders may be attackers too.
            return several and lean <= 0.25
        if target is None:
            return several and bystanders <= 0.4
        if self.ground is Ground.OVERSIZED:
            return lean <= 0.12 and bystanders <= 0.12
        return several and lean <= 0.2 and bystanders <= 0.12


def lone_charges(entry: Entry, peers: Sequence[Entry]) -> Iterator[Charge]:
    """Yield what one update gives away by itself."""
    for shift in entry.shifts:
        if shift.gain < max(shift.family.floor, 0.6 * entry.strength(shift.family)):
            continue
        if is_patch(shift, peers):
            yield Charge(shift, Ground.PATCH, patch=True)
        elif shift.family is BROAD:
            yield Charge(shift, Ground.OVERSIZED)


def _patterns(entries: Sequence[Entry], family: Family) -> list[tuple[int, Shift]]:
    return [
        (entry.node, shift)
        for entry in entries
        for shift in entry.shifts
        if entry.round >= _FIRST_SHARED_ROUND[family]
        and shift.family is family
        and shift.gain >= family.floor
    ]


def shared_charges(suspects: Sequence[Entry], everyone: Sequence[Entry]) -> Iterator[Charge]:
    """Yield, for each family, the pattern that most resembles what other nodes' updates hold.

    The look-alikes are averaged, which cancels what is peculiar to each.
    """
    for family, bar in _LIKENESS.items():
        pool = _patterns(everyone, family)
        groups = [
            [
                shift,
                *(other for owner, other in pool if owner != node and shift.likeness(other) >= bar),
            ]
            for node, shift in _patterns(suspects, family)
        ]
        group = max(groups, key=lambda shifts: (len(shifts), shifts[0].gain), default=[])
        if len(group) > 1:
            mean = torch.stack([shift.pattern for shift in group]).mean(0)
            mean *= group[0].pattern.norm() / mean.norm()
            shared = replace(group[0], pattern=mean)
            if family.targeted or shared.concentration >= _CLASSWISE_PATCH:
                yield Charge(shared, Ground.SHARED, patch=is_patch(shared, suspects))
