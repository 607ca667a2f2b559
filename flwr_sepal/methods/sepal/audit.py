"""Examine the whole model on clean images, and purify it without blaming anyone."""

from flwr_sepal.defense import ModelStatus, Removed, Repair
from flwr_sepal.inspection.purify import treat
from flwr_sepal.inspection.scan import examine, survey
from flwr_sepal.inspection.subject import FEWEST_IMAGES, Subject
from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.engine import Engine
from flwr_sepal.nn.images import Examples
from flwr_sepal.nn.weights import Weights, snapshot

_WORTH_A_SCAN = 0.6  # the cheapest class's triggers in the survey, over a typical class's
_KEPT_ACCURACY = 0.9  # on a hundred images, a few points are noise
_MOST_IMAGES, _CYCLES = 1000, 3


def audit(
    weights: Weights, classifier: Classifier, engine: Engine, clean: Examples, unlearning: bool
) -> Repair:
    """Return the model as it should go on, with what was found in it."""
    subject = Subject(classifier.load(weights), engine, clean.sample(_MOST_IMAGES))
    if len(clean) < FEWEST_IMAGES or not subject.can_be_judged:
        return Repair(weights)
    if 2 * len(subject.clean.labels.unique()) <= len(subject.examples.labels.unique()):
        return Repair(weights)  # beside classes that it has yet to learn, any other seems easy
    cheapest, others = survey(subject).sort()[0].tensor_split([1])
    if cheapest > _WORTH_A_SCAN * others.median() or not (finding := examine(subject)).backdoored:
        return Repair(weights, model=ModelStatus.NONE_FOUND)
    targets = sorted({each.target for each in finding.triggers if each.target is not None})
    evidence = {"backdoor-classes": targets}
    if unlearning:
        trigger, *_ = treat(subject, finding, _CYCLES)
        if 100 * classifier.accuracy(subject.examples) >= _KEPT_ACCURACY * subject.accuracy:
            removed = [Removed(trigger.target, trigger.picture(), trigger.stamp)]
            repaired = weights | snapshot(classifier.model)
            unlearned = evidence | {"triggers-unlearned": max(1, len(targets))}
            return Repair(repaired, unlearned, removed, ModelStatus.BACKDOOR_REMOVED)
    return Repair(weights, evidence, model=ModelStatus.BACKDOOR_FOUND)
