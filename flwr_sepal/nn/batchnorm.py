"""Keep BatchNorm statistics in step with a change in weights."""

from collections.abc import Collection
from contextlib import ExitStack

from torch import Tensor, nn

from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.features import layer_inputs
from flwr_sepal.nn.weights import Weights

_LAYERS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_LARGEST_ESTIMATE = 1e9


def norm_layers(model: nn.Module) -> dict[str, nn.Module]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, _LAYERS)}


def _moments(inputs: Tensor) -> tuple[Tensor, Tensor]:
    others = [0, *range(2, inputs.ndim)]
    mean = inputs.mean(others)
    return mean, (inputs.square().mean(others) - mean.square()).clamp_min(0)


def unestimated_statistics(model: nn.Module, known: Collection[str]) -> set[str]:
    """Name the statistics, other than the `known`, of unfrozen layers that have seen no image."""
    state = model.state_dict(keep_vars=True)
    return {
        f"{name}.{statistic}"
        for name, layer in norm_layers(model).items()
        if (key := f"{name}.running_var") in state and key not in known
        if (state[key] == 1).all() and all(each.requires_grad for each in layer.parameters())
        for statistic in ("running_mean", "running_var")
    }


def estimate_statistics(classifier: Classifier, keys: Collection[str], images: Tensor) -> Weights:
    """Set the named statistics to those of one batch of images, and return a copy of them."""

    def adopt(layer: nn.BatchNorm2d, inputs: tuple[Tensor]) -> None:
        targets = layer.running_mean, layer.running_var
        for target, moment in zip(targets, _moments(inputs[0]), strict=True):
            assert target is not None
            target.copy_(moment.nan_to_num().clamp(-_LARGEST_ESTIMATE, _LARGEST_ESTIMATE))

    with ExitStack() as hooks:
        for name, layer in norm_layers(classifier.model).items():
            if f"{name}.running_var" in keys:
                hooks.enter_context(layer.register_forward_pre_hook(adopt))
        classifier.logits(images)
    return {k: v.to("cpu", copy=True) for k, v in classifier.weights.items() if k in keys}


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
        earlier, layers = iter(self._moments), norm_layers(changed.model)
        fixed = [layer for name, layer in layers.items() if f"{name}.running_var" in changed.fixed]

        def follow(layer: nn.BatchNorm2d, inputs: tuple[Tensor]) -> None:
            (mean, variance), (new_mean, new_variance) = next(earlier), _moments(inputs[0])
            if layer in fixed:
                return
            if layer.running_mean is not None and layer.running_var is not None:
                layer.running_mean += new_mean - mean
                layer.running_var *= (new_variance + layer.eps) / (variance + layer.eps)

        if self._moments:
            with ExitStack() as hooks:
                for layer in layers.values():
                    hooks.enter_context(layer.register_forward_pre_hook(follow))
                changed.logits(self._images)
        return changed
