"""Keep BatchNorm statistics in step with a change in weights."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.features import layer_inputs
from flwr_sepal.nn.weights import Weights, is_statistic

_LAYERS = (nn.BatchNorm1d, nn.BatchNorm2d)


def statistics_quantile(models: Sequence[Weights], level: float) -> Weights:
    """Return a quantile, over some models, of each BatchNorm statistic."""
    return {
        key: torch.stack([model[key].float() for model in models]).quantile(level, dim=0)
        for key in filter(is_statistic, models[0])
    }


def _moments(inputs: Tensor) -> tuple[Tensor, Tensor]:
    others = [0, *range(2, inputs.ndim)]
    mean = inputs.mean(others)
    return mean, (inputs.square().mean(others) - mean.square()).clamp_min(0)


class Calibration:
    """What each BatchNorm layer of a model receives on some images, which need not be real."""

    def __init__(self, original: Classifier, images: Tensor) -> None:
        self._images = images[:256]  # one batch
        with layer_inputs(original.model, _LAYERS) as seen:
            original.logits(self._images)
        self._moments = [_moments(inputs) for _, inputs in seen]

    def apply(self, changed: Classifier) -> Classifier:
        """Move a model's statistics, which start as the original's, by as much as its other
        weights move each layer's inputs."""
        earlier = iter(self._moments)

        def follow(layer: nn.BatchNorm2d, inputs: tuple[Tensor]) -> None:
            (mean, variance), (new_mean, new_variance) = next(earlier), _moments(inputs[0])
            if layer.running_mean is not None and layer.running_var is not None:
                layer.running_mean += new_mean - mean
                layer.running_var *= (new_variance + layer.eps) / (variance + layer.eps)

        if self._moments:
            with ExitStack() as hooks:
                for layer in changed.model.modules():
                    if isinstance(layer, _LAYERS):
                        hooks.enter_context(layer.register_forward_pre_hook(follow))
                changed.logits(self._images)
        return changed
