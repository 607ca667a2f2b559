"""Subtract past contributions from a model without wrecking it."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from flwr_sepal.classifier import Classifier
from flwr_sepal.features import layer_inputs
from flwr_sepal.images import Examples
from flwr_sepal.search.probes import make_lookalikes
from flwr_sepal.weights import Weights, flatten, snapshot, unflatten

_KEPT_CONFIDENCE = 0.85


def recalibrate(changed: Classifier, original: Classifier, images: Tensor) -> None:
    """Move BatchNorm statistics by as much as a change in weights moved each layer's inputs."""
    with layer_inputs(original.model, (nn.BatchNorm2d,)) as seen:
        original.logits(images)
    earlier = iter(seen)

    def follow(layer: nn.BatchNorm2d, inputs: tuple[Tensor]) -> None:
        variance, mean = torch.var_mean(next(earlier)[1], (0, 2, 3))
        new_variance, new_mean = torch.var_mean(inputs[0], (0, 2, 3))
        if layer.running_mean is not None and layer.running_var is not None:
            layer.running_mean += new_mean - mean
            layer.running_var *= (new_variance + layer.eps) / (variance + layer.eps)

    with ExitStack() as hooks:
        for layer in changed.model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                hooks.enter_context(layer.register_forward_pre_hook(follow))
        changed.logits(images)


def _confidence(classifier: Classifier, examples: Examples) -> float:
    probabilities = classifier.logits(examples.images).softmax(1)
    return float(probabilities.gather(1, examples.labels[:, None]).mean())


def retract(
    weights: Weights, debt: Tensor, keys: Sequence[str], changed: Classifier, original: Classifier
) -> tuple[Weights, float]:
    """Subtract the largest part of `debt` that leaves the model recognizing its own lookalikes.

    Returns the weights and that part, which is 0 if even an eighth does too much harm. `changed`
    and `original` are overwritten.
    """
    check = make_lookalikes(original.load(weights), 60)
    needed = _KEPT_CONFIDENCE * _confidence(original, check)
    for part in (1.0, 0.5, 0.25, 0.125):
        changed.load(unflatten(flatten(weights, keys) - part * debt, weights, keys))
        recalibrate(changed, original, check.images)
        if _confidence(changed, check) >= needed:
            return snapshot(changed.model), part
    return weights, 0.0
