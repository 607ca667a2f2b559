"""Examine the whole model on clean images, and purify it without blaming anyone."""

from dataclasses import dataclass, field

from torch import Tensor

from flwr_sepal.defense import ModelStatus, Removed, Repair
from flwr_sepal.inspection.purify import treat
from flwr_sepal.inspection.scan import Finding, examine
from flwr_sepal.inspection.sizes import survey
from flwr_sepal.inspection.subject import FEWEST_IMAGES, Subject
from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.engine import Engine
from flwr_sepal.nn.images import Examples
from flwr_sepal.nn.weights import Weights, snapshot
from flwr_sepal.triggers.candidates import Patches, Veils, Warps

_WORTH_A_SCAN = 0.6  # the cheapest class's triggers in the survey, over a typical class's
_KEPT_ACCURACY = 0.9  # on a hundred images, a few points are noise
_MOST_IMAGES, _CYCLES = 1000, 3
_LAPSE = 10  # audits


@dataclass
class Audit:
    """A class is `confirmed` once two audits in a row find a backdoor to it. In a half-trained
    model, one class or another is often easy to force for a round. None stands for all classes.

    `confirmed` counts the audits that may yet pass without a sighting before it lapses.
    """

    sighted: list[int | None] = field(default_factory=list)
    confirmed: dict[int | None, int] = field(default_factory=dict)

    def run(
        self,
        weights: Weights,
        classifier: Classifier,
        engine: Engine,
        clean: Examples,
        unlearning: bool,
    ) -> Repair:
        """Return the model as it should go on, with what was found in it."""
        subject = Subject(classifier.load(weights), engine, clean.sample(_MOST_IMAGES))
        earlier, self.sighted = self.sighted, []
        self.confirmed = {target: left - 1 for target, left in self.confirmed.items() if left}
        if not _can_be_judged(subject):
            return Repair(weights)
        cheap = _stands_out(survey(subject, Patches, Veils)) or _stands_out(survey(subject, Warps))
        if not cheap or not (finding := examine(subject)).backdoored:
            return Repair(weights, model=ModelStatus.NONE_FOUND)
        self.sighted = list(dict.fromkeys(each.target for each in finding.triggers))
        self.confirmed |= {c: _LAPSE for c in self.sighted if c in earlier or c in self.confirmed}
        targets = sorted(each for each in self.sighted if each is not None)
        if set(self.sighted).isdisjoint(self.confirmed):
            return Repair(weights, {"unconfirmed-classes": targets})
        evidence = {"backdoor-classes": targets}
        if unlearning and (removed := _unlearn(subject, finding)):
            repaired = weights | snapshot(classifier.model)
            unlearned = evidence | {"triggers-unlearned": max(1, len(targets))}
            return Repair(repaired, unlearned, [removed], ModelStatus.BACKDOOR_REMOVED)
        return Repair(weights, evidence, model=ModelStatus.BACKDOOR_FOUND)


def _can_be_judged(subject: Subject) -> bool:
    """Beside classes that a model has yet to learn, any other seems easy."""
    if len(subject.examples) < FEWEST_IMAGES or not subject.can_be_judged:
        return False
    return 2 * len(subject.clean.labels.unique()) > len(subject.examples.labels.unique())


def _stands_out(sizes: Tensor) -> bool:
    cheapest, others = sizes.sort()[0].tensor_split([1])
    return bool(cheapest <= _WORTH_A_SCAN * others.median())


def _unlearn(subject: Subject, finding: Finding) -> Removed | None:
    """Change the subject's classifier. Return None if that cost too much accuracy to keep."""
    trigger, *_ = treat(subject, finding, _CYCLES)
    if 100 * subject.classifier.accuracy(subject.examples) < _KEPT_ACCURACY * subject.accuracy:
        return None
    return Removed(trigger.target, trigger.picture(), trigger.stamp)
