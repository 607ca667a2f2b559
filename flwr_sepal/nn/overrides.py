"""Change how a model's own code runs, for the length of a `with` block, without editing it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_DETACHES = (Tensor.detach, torch.detach, Tensor.data.__get__)  # type: ignore[attr-defined]
_SIGMOIDS = (
    *(torch.sigmoid, Tensor.sigmoid, functional.sigmoid, torch.special.expit),
    *(torch.sigmoid_, Tensor.sigmoid_),
)


class KeepGradients(TorchFunctionMode):
    """Undoes `no_grad` and inference mode, and with `past_detach` also `detach`.

    A frozen backbone passes a trigger on like any other, so a search must see through it.
    """

    def __init__(self, past_detach: bool = False) -> None:
        super().__init__()
        self._past_detach = past_detach

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._past_detach and func in _DETACHES and not isinstance(args[0], nn.Parameter):
            return args[0]
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        in_place = name.endswith("_") and not name.endswith("__")
        updates_state = "out" in kwargs or (in_place and isinstance(args[0], nn.Parameter))
        with torch.inference_mode(False), torch.set_grad_enabled(not updates_state):
            return func(*args, **kwargs)


class KeepFloat32(TorchFunctionMode):
    """Undoes casts such as `images.half()`, which suit only the weights' original type."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.half, Tensor.bfloat16, Tensor.double):
            func = Tensor.float
        return func(
            *map(_as_float32, args), **{k: _as_float32(v) for k, v in (kwargs or {}).items()}
        )


def _as_float32(value: Any) -> Any:
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.float()
    return torch.float32 if isinstance(value, torch.dtype) and value.is_floating_point else value


class SigmoidInputs(TorchFunctionMode):
    """Collects what goes into each sigmoid of a few numbers an image.

    Those are the exact logits. Past 17 a sigmoid gives 1, from which none can be recovered.
    """

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _SIGMOIDS and args and args[0].shape[2:].numel() == 1:
            self.seen.append(args[0].clone())
        return func(*args, **(kwargs or {}))
