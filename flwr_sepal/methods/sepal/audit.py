"""Examine the whole model on clean images, and purify it without blaming anyone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from flwr_sepal.defense import Evidence, ModelStatus, Removed, Repair
from flwr_sepal.inspection.scan import examine
from flwr_sepal.inspection.sizes import relative, survey
from flwr_sepal.inspection.subject import FEWEST_IMAGES, Subject
from flwr_sepal.inspection.unlearning import Aim, Schedule, unlearn
from flwr_sepal.nn.weights import Weights, snapshot
from flwr_sepal.triggers.candidates import ANY_WRONG, Candidates, Patches, Veils, Warps
from flwr_sepal.triggers.recovered import RecoveredTrigger

MOST_IMAGES = 1000

_WORTH_A_SCAN, _CHEAP = 0.6, 0.75  # a class's triggers in the survey, over a typical class's
_KEPT_ACCURACY = 0.9  # on a hundred images, a few points are noise
_CLASSES_A_ROUND = 10  # with more, the survey skips rounds
_LAPSE = 10  # surveys
_FIRM = Schedule(cycles=3, search=(15, 4), training_steps=30, keep=24.0)
_GENTLE = replace(_FIRM, keep=100.0)


class Accusations(NamedTuple):
    """The triggers that suspected nodes keep teaching, and those that nodes are excluded for."""

    suspected: Sequence[RecoveredTrigger] = ()
    excluded: Sequence[RecoveredTrigger] = ()

    @property
    def triggers(self) -> list[RecoveredTrigger]:
        return [*self.suspected, *self.excluded]


@dataclass(frozen=True)
class Sighting:
    """A backdoor to a class, or to ANY_WRONG. Sightings of the same one are equal."""

    target: int
    warped: bool
    scanned: bool = field(default=True, compare=False)
    """Whether scans found it, with no help from an accusation."""
    age: int = field(default=0, compare=False)
    """The surveys since it last showed."""


@dataclass
class Audit:
    """In a half-trained model, one class or another is often easy to force for a round. So a
    backdoor is `confirmed` by two scans in a row, or by a cheap class that updates point to too.

    `sighted` holds what the latest scan found.
    """

    sighted: list[Sighting] = field(default_factory=list)
    confirmed: list[Sighting] = field(default_factory=list)

    def about(self, target: int | None) -> list[Sighting]:
        return [each for each in self.confirmed if each.target == target]

    def run(
        self,
        number: int,
        weights: Weights,
        subject: Subject,
        accusations: Accusations,
        unlearning: bool,
    ) -> Repair:
        """Return the model as it should go on after a round, with what was found in it.

        Unlearning hides a backdoor from the survey, while attackers may still teach it. So it goes
        on gently until the backdoor lapses, or somebody is excluded for it.
        """
        due, earlier = not number % math.ceil(subject.classifier.classes / _CLASSES_A_ROUND), []
        if due:
            earlier, self.sighted = self.sighted, []
            self.confirmed = [replace(s, age=s.age + 1) for s in self.confirmed if s.age < _LAPSE]
        if not _can_be_judged(subject):
            return Repair(weights)
        if due:
            self._survey(subject, earlier, accusations)
        stopped = {each.target for each in accusations.excluded}
        shown = [each for each in self.confirmed if due and not each.age]
        treated = [s for s in self.confirmed if s in shown or s.target not in stopped]
        if not (shown or (treated and unlearning)):
            if self.sighted:
                return Repair(weights, {"unconfirmed-classes": _classes(self.sighted)})
            return Repair(weights, model=ModelStatus.NONE_FOUND) if due else Repair(weights)
        evidence: Evidence = {"backdoor-classes": _classes(treated)}
        schedule = _FIRM if shown else _GENTLE
        if unlearning and (removed := _treat(subject, treated, accusations.triggers, schedule)):
            repaired = weights | snapshot(subject.classifier.model)
            evidence = {**evidence, "triggers-unlearned": len(treated)}
            return Repair(repaired, evidence, removed, ModelStatus.BACKDOOR_REMOVED)
        return Repair(weights, evidence, model=ModelStatus.BACKDOOR_FOUND)

    def _survey(self, subject: Subject, earlier: list[Sighting], accusations: Accusations) -> None:
        """Renew the backdoors that show, and add new ones. Only a new one is worth a full scan."""
        ratios = {False: _ratios(subject, Patches, Veils), True: _ratios(subject, Warps)}
        scanned = [each for each in self.confirmed if each.scanned]
        if any(
            min(own) <= _WORTH_A_SCAN and Sighting(own.index(min(own)), warped) not in scanned
            for warped, own in ratios.items()
        ):
            self.sighted = [
                Sighting(ANY_WRONG if each.target is None else each.target, each.kind == Warps.kind)
                for each in examine(subject).triggers
            ]
        repeated = {each.target for each in (*earlier, *scanned)}
        shown = [each for each in self.sighted if each.target in repeated]
        accused = [Sighting(t.target, False) for t in accusations.triggers if t.target is not None]
        shown += [
            replace(each, scanned=each in scanned, age=0)
            for each in (*self.confirmed, *accused)
            if each.target != ANY_WRONG and ratios[each.warped][each.target] <= _CHEAP
        ]
        self.confirmed = list(dict.fromkeys([*shown, *self.confirmed]))


def _can_be_judged(subject: Subject) -> bool:
    """Beside classes that a model has yet to learn, any other seems easy."""
    if len(subject.examples) < FEWEST_IMAGES or not subject.can_be_judged:
        return False
    return 2 * len(subject.clean.labels.unique()) > len(subject.examples.labels.unique())


def _ratios(subject: Subject, *kinds: type[Candidates]) -> list[float]:
    sizes = survey(subject, *kinds).tolist()
    return relative(sizes, range(len(sizes)))


def _classes(sightings: Sequence[Sighting]) -> list[int]:
    return sorted({each.target for each in sightings} - {ANY_WRONG})


def _treat(
    subject: Subject,
    backdoors: Sequence[Sighting],
    known: Sequence[RecoveredTrigger],
    schedule: Schedule,
) -> list[Removed]:
    """Change the subject's classifier. Return nothing if that cost too much accuracy to keep."""
    removed = []
    for warped in (False, True):
        if targets := [each.target for each in backdoors if each.warped == warped]:
            leads = [each for each in known if each.target in targets and not warped]
            trigger, *_ = unlearn(subject, Aim(targets, warped, known=leads), schedule)
            removed.append(Removed(trigger.target, trigger.picture(), trigger.stamp))
    accuracy = 100 * subject.classifier.accuracy(subject.examples)
    return removed if accuracy >= _KEPT_ACCURACY * subject.accuracy else []
