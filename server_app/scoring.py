"""Measure MA, ASR and ACC. Only this module sees both the test set and the triggers."""

from collections.abc import Sequence

import torch

from flwr_sepal import Backdoor
from flwr_sepal.lab import evenly_spaced
from flwr_sepal.toolkit import Classifier, Examples

CLEAN_PER_TRIGGERED = 10
"""ACC counts one triggered copy for this many clean images, as SuDA's tables do."""

_PER_TRIGGER = 2000  # with several triggers, each is scored on this many images


def score(
    classifier: Classifier, test: Examples, backdoors: Sequence[Backdoor]
) -> dict[str, float]:
    """Return the three percentages. With several backdoors, the most successful one counts."""
    main = classifier.accuracy(test)
    test = test if len(backdoors) == 1 else evenly_spaced(test, _PER_TRIGGER)
    success, unmoved = max(_under_trigger(classifier, test, backdoor) for backdoor in backdoors)
    return {
        "main_accuracy": 100 * main,
        "attack_success_rate": 100 * success,
        "total_accuracy": 100 * (CLEAN_PER_TRIGGERED * main + unmoved) / (CLEAN_PER_TRIGGERED + 1),
    }


def _under_trigger(
    classifier: Classifier, test: Examples, backdoor: Backdoor
) -> tuple[float, float]:
    """Return the shares of triggered images that obey the attacker, and that stay right."""
    predicted = torch.cat([classifier.predict(backdoor.trigger(x)) for x in test.images.split(256)])
    wanted = backdoor.wanted(test.labels)
    victims = wanted != test.labels
    success = int((predicted == wanted)[victims].sum()) / max(1, int(victims.sum()))
    return success, int((predicted == test.labels).sum()) / len(test)
