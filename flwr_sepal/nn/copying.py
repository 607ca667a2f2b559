"""Copy any model, including those on which `copy.deepcopy` fails, and change the copy's layers."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from flwr_sepal.errors import SetupError


class _WithoutHistory(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def copy_model[Copied](model: Copied, memo: dict[int, Any] | None = None) -> Copied:
    """Return a deep copy that can be trained, even of a model made in inference mode.

    Computed tensors that the model holds, such as its latest activations or the weight that
    `weight_norm` derives, are copied without their history.
    """
    try:
        with torch.inference_mode(False), torch.no_grad(), _WithoutHistory():
            return copy.deepcopy(model, memo)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise SetupError(
            f"the model cannot be copied ({error}); "
            "pass one that holds no open file, lock or connection"
        ) from error


def replace_layer(model: nn.Module, old: nn.Module, new: nn.Module) -> None:
    """Put a layer in another's place, under each name that the other has in the model."""
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if layer is old:
            model.set_submodule(name, new)
