"""The check that a repair must pass: the model still knows what it knew."""

from flwr_sepal.classifier import Classifier
from flwr_sepal.images import Examples
from flwr_sepal.search.probes import make_lookalikes

_LOOKALIKES, _CLEAN = 40, 400
# Lookalikes are fitted to the very weights that change, so they lose more than real images do.
_KEPT_ON_LOOKALIKES, _KEPT_ON_CLEAN = 0.85, 0.93


def _confidence(classifier: Classifier, examples: Examples) -> float:
    probabilities = classifier.logits(examples.images).softmax(1)
    return float(probabilities.gather(1, examples.labels[:, None]).mean())


class HarmCheck:
    """Holds repairs to most of the confidence that a model had before them."""

    def __init__(self, model: Classifier, clean: Examples | None) -> None:
        self.examples = clean.sample(_CLEAN) if clean else make_lookalikes(model, _LOOKALIKES)
        kept = _KEPT_ON_LOOKALIKES if clean is None else _KEPT_ON_CLEAN
        self._needed = kept * _confidence(model, self.examples)

    def passes(self, repaired: Classifier) -> bool:
        return _confidence(repaired, self.examples) >= self._needed
