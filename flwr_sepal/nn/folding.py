"""Merge BatchNorm layers into the convolutions before them, which saves a fifth of a pass."""

from contextlib import ExitStack
from itertools import chain

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.copying import copy_model, replace_layer
from flwr_sepal.nn.first_layer import FirstLayer, quicken
from flwr_sepal.nn.tracing import Step, Trace
from flwr_sepal.nn.weights import Weights


def foldable_pairs(classifier: Classifier) -> dict[str, str]:
    """Name each convolution whose output only a BatchNorm layer reads, with that layer.

    Both must run once, and nothing else may read their weights. Nothing is folded in a model that
    branches on values, since one pass does not show all that it can do.
    """
    layers = {
        name: layer
        for name, layer in classifier.model.named_modules()
        if type(layer) in (nn.Conv2d, FirstLayer, nn.BatchNorm2d)
    }
    returned: dict[nn.Module, Tensor] = {}
    with ExitStack() as hooks, torch.no_grad(), Trace() as trace:
        for layer in layers.values():
            hooks.enter_context(
                layer.register_forward_hook(lambda at, _, output: returned.update({at: output}))
            )
        classifier(torch.zeros(2, *classifier.shape, device=classifier.device))
    steps = {name: _only_step(trace, layer, returned.get(layer)) for name, layer in layers.items()}
    norms = {
        id(step): name
        for name, step in steps.items()
        if step and isinstance(layers[name], nn.BatchNorm2d) and layers[name].track_running_stats
    }
    pairs = {}
    for name, step in steps.items():
        if step and isinstance(layers[name], nn.Conv2d):
            readers = trace.readers(step.outputs[0])
            if len(readers) == 1 and id(readers[0]) in norms:
                pairs[name] = norms[id(readers[0])]
    return {} if trace.branches else pairs


def _only_step(trace: Trace, layer: nn.Module, output: Tensor | None) -> Step | None:
    """Return the step that gave a layer's output, if no other reads its weights."""
    own = [each for each in chain(layer.parameters(), layer.buffers()) if each.is_floating_point()]
    readers = [trace.readers(each) for each in own]
    if not own or any(len(each) != 1 or each[0] is not readers[0][0] for each in readers):
        return None
    step = readers[0][0]
    return step if len(step.outputs) == 1 and step.outputs[0] is output else None


class Folded:
    """A classifier's architecture for frozen passes, which takes its weights with each call.

    Its own weights are NaN. So a model that reaches a tensor or a merged layer by some other way
    than its name gives NaN, rather than the plausible answers of other weights. It keeps those that
    are fixed, except in the layers that it merges.
    """

    def __init__(self, classifier: Classifier) -> None:
        self._device, self._shell = classifier.device, copy_model(classifier)
        self.pairs = foldable_pairs(self._shell)
        model = self._shell.model
        self._epsilons = {norm: model.get_submodule(norm).eps for norm in self.pairs.values()}
        self._dtypes = {key: value.dtype for key, value in model.state_dict().items()}
        tensors = dict(chain(model.named_parameters(), model.named_buffers()))
        paired = {*self.pairs, *self.pairs.values()}
        self._fixed = {
            key: tensors[key].detach().clone()
            for key in classifier.fixed
            if key.rpartition(".")[0] in paired
        }
        self._shell.fixed.difference_update(self._fixed)
        for conv, norm in self.pairs.items():
            bias = torch.zeros_like(tensors[f"{norm}.running_mean"])
            model.get_submodule(conv).bias = nn.Parameter(bias, requires_grad=False)
            replace_layer(model, model.get_submodule(norm), nn.Identity())
        quicken(model)
        state = model.state_dict(keep_vars=True)
        self._layouts = {  # channels-last, where the classifier has it
            key: torch.empty_like(value, device="meta") for key, value in state.items()
        }
        merged = [v for k, v in tensors.items() if k.rpartition(".")[0] in self._epsilons]
        for each in chain(state.values(), merged):
            if each.is_floating_point():
                each.data = each.new_full((), torch.nan).expand(each.shape)

    def fold(self, weights: Weights) -> Weights:
        """Turn the classifier's weights into those that a call takes."""
        weights = {key: weights[key].to(self._device, dtype) for key, dtype in self._dtypes.items()}
        weights |= self._fixed
        for conv, norm in self.pairs.items():
            weights[f"{conv}.weight"], weights[f"{conv}.bias"] = fuse_conv_bn_weights(
                weights[f"{conv}.weight"],
                weights.get(f"{conv}.bias"),
                weights[f"{norm}.running_mean"],
                weights[f"{norm}.running_var"],
                self._epsilons[norm],  # type: ignore[arg-type]
                weights.get(f"{norm}.weight"),
                weights.get(f"{norm}.bias"),
            )
        return {
            f"model.{key}": _laid_out(weights[key], like) for key, like in self._layouts.items()
        }

    def __call__(self, folded: Weights, images: Tensor) -> Tensor:
        logits: Tensor = torch.func.functional_call(self._shell, folded, images, tie_weights=False)
        return logits


def _laid_out(value: Tensor, like: Tensor) -> Tensor:
    """A backward pass cannot keep a tensor that was made in inference mode."""
    if value.ndim == 4 or value.is_inference():
        return value.new_empty_strided(like.shape, like.stride()).copy_(value)
    return value
