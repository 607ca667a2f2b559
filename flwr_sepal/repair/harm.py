"""The check that a repair must pass: the model still knows what it knew."""

from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.images import Examples
from flwr_sepal.triggers.probes import make_lookalikes

_LOOKALIKES, _CLEAN = 40, 400
_KEPT_ACCURACY = 0.95


class HarmCheck:
    """Measures accuracy on clean data, or without any, confidence on the model's lookalikes."""

    def __init__(self, model: Classifier, clean: Examples | None) -> None:
        self._real = clean is not None
        self.examples = clean.sample(_CLEAN) if clean else make_lookalikes(model, _LOOKALIKES)
        self._before = self._measure(model)

    def passes(self, repaired: Classifier, kept_confidence: float) -> bool:
        """Lookalikes are fitted to the very weights that change, so they lose more than real
        images do. How much more depends on the kind of repair."""
        kept = _KEPT_ACCURACY if self._real else kept_confidence
        return self._measure(repaired) >= kept * self._before

    def _measure(self, model: Classifier) -> float:
        if self._real:
            return model.accuracy(self.examples)
        probabilities = model.logits(self.examples.images).softmax(1)
        return float(probabilities.gather(1, self.examples.labels[:, None]).mean())
