"""Merge BatchNorm layers into the convolutions before them, which saves a fifth of a pass."""

import copy
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.first_layer import quicken
from flwr_sepal.nn.weights import Weights, is_statistic
from flwr_sepal.triggers.probes import make_blobs


def _pairs(classifier: Classifier) -> dict[str, str]:
    """Name each convolution whose output goes straight into a BatchNorm layer, with that layer."""
    pairs: dict[str, str] = {}
    latest: list[tuple[str, Tensor]] = []

    def note(name: str, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        if type(layer) is nn.Conv2d:
            latest[:] = [(name, output)]
        elif latest and inputs[0] is latest[0][1] and layer.affine and layer.track_running_stats:
            pairs[latest[0][0]] = name

    with ExitStack() as hooks:
        for name, layer in classifier.model.named_modules():
            if type(layer) in (nn.Conv2d, nn.BatchNorm2d):
                hooks.enter_context(layer.register_forward_hook(partial(note, name)))
        classifier.logits(torch.zeros(2, *classifier.shape))
    return pairs


class Folded:
    """A classifier's architecture for frozen passes, which takes its weights with each call.

    A model that would compute something else when folded is left as it is.
    """

    def __init__(self, classifier: Classifier) -> None:
        trial, images = copy.deepcopy(classifier), make_blobs(2, classifier.shape)
        weights = trial.model.state_dict()
        for key in filter(is_statistic, weights):
            weights[key].uniform_(0.5, 1.5)
        expected = trial.logits(images)
        self._adopt(classifier, _pairs(classifier))
        try:
            found = self(self.fold(weights), images.to(classifier.device))
            same = bool((found - expected).abs().max() <= 5e-3 * expected.std(1).max())
        except Exception:  # the model reads a layer that is gone
            same = False
        if not same:
            self._adopt(classifier, {})

    def _adopt(self, classifier: Classifier, pairs: dict[str, str]) -> None:
        self.device, self._shell = classifier.device, copy.deepcopy(classifier)
        model = self._shell.model
        self.pairs: dict[str, tuple[str, Any]] = {
            conv: (norm, model.get_submodule(norm).eps) for conv, norm in pairs.items()
        }
        for conv, norm in pairs.items():
            model.get_submodule(conv).bias = model.get_submodule(norm).bias
            model.set_submodule(norm, nn.Identity())
        quicken(model)
        self._layouts = {  # channels-last, where the classifier has it
            key: (value.shape, value.stride()) if value.ndim == 4 else None
            for key, value in model.state_dict().items()
        }

    def fold(self, weights: Weights) -> Weights:
        """Turn the classifier's weights into those that a call takes."""
        weights = {key: value.to(self.device) for key, value in weights.items()}
        for conv, (norm, epsilon) in self.pairs.items():
            scale = weights[f"{norm}.weight"] * (weights[f"{norm}.running_var"] + epsilon).rsqrt()
            offset = weights.get(f"{conv}.bias", 0) - weights[f"{norm}.running_mean"]
            weights[f"{conv}.weight"] = weights[f"{conv}.weight"] * scale.view(-1, 1, 1, 1)
            weights[f"{conv}.bias"] = weights[f"{norm}.bias"].addcmul(offset, scale)
        return {
            f"model.{key}": value.new_empty_strided(*layout).copy_(value) if layout else value
            for key, layout in self._layouts.items()
            for value in [weights[key]]
        }

    def __call__(self, folded: Weights, images: Tensor) -> Tensor:
        logits: Tensor = torch.func.functional_call(self._shell, folded, images, tie_weights=False)
        return logits
