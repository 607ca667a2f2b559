"""Record a forward pass as it really runs, whatever the model's code looks like."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Place = tuple[Hashable, ...]
"""The keys, indices and field names that lead to a tensor in a nested value."""

_READS_VALUES = {
    *(Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__contains__),
    *(Tensor.__bool__, Tensor.__float__, Tensor.__int__, Tensor.__index__),
    *(Tensor.equal, Tensor.allclose, torch.equal, torch.allclose),
}


def tensors_in(value: Any, place: Place = ()) -> Iterator[tuple[Place, Tensor]]:
    """Yield each tensor in nested mappings, sequences and records, with its place."""
    if isinstance(value, Tensor):
        yield place, value
        return
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    elif isinstance(value, tuple | list):
        value = dict(enumerate(value))
    elif not isinstance(value, Mapping) and (
        dataclasses.is_dataclass(value) or hasattr(value, "logits")
    ):
        value = {name: getattr(value, name) for name in dir(value) if not name.startswith("_")}
    for key, part in value.items() if isinstance(value, Mapping) else ():
        yield from tensors_in(part, (*place, key))


class Step(NamedTuple):
    """One call of a torch function. `cut` says that it dropped a gradient that it was given."""

    function: Callable[..., Any]
    inputs: list[Tensor]
    outputs: list[Tensor]
    cut: bool


class Trace(TorchFunctionMode):
    """Notes each step in its block that computes with tensors; asking for a shape is none.

    `branches` says that values left torch for Python, so that other inputs may take other steps.
    """

    def __init__(self) -> None:
        super().__init__()
        self.branches = False
        self.steps: list[Step] = []
        self._readers: dict[int, list[Step]] = defaultdict(list)

    def readers(self, tensor: Tensor) -> list[Step]:
        """Return the steps that read a tensor or wrote to it."""
        return self._readers[id(tensor)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        inputs, outputs = ([t for _, t in tensors_in(each)] for each in ((args, kwargs), result))
        self.branches |= func in _READS_VALUES
        if outputs or func in _READS_VALUES or func is Tensor.__setitem__:
            cut = not torch.is_grad_enabled() and any(each.requires_grad for each in inputs)
            self.steps.append(step := Step(func, inputs, outputs, cut))
            for each in inputs:
                self._readers[id(each)].append(step)
        return result
