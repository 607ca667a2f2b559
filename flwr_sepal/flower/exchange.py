"""How the arrays that nodes exchange relate to the model's state: their names and dtypes."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from flwr_sepal.defense.screening import MalformedError, Reply, encode
from flwr_sepal.errors import SetupError, gathered
from flwr_sepal.flower.arrays import NUMBERS
from flwr_sepal.nn.keys import match_keys
from flwr_sepal.nn.listing import guessed_keys, listed_keys
from flwr_sepal.nn.weights import Weights, conform, is_counter

_REMEDY = "the global arrays must be the state_dict() of Defended's model, or a part of it"
_HEADER_BYTES = 64  # NumPy's format names the dtype within these


class Exchange:
    """`names` gives the model's key for each global array.

    The defense and the inner strategy compute in float32 or wider. Narrower floats are widened on
    the way in, and the global arrays go out in the dtypes that they had.
    `state` is that of the copy of the model that the defense computes with, if there is one.
    """

    def __init__(self, sent: Weights, model: nn.Module | None, state: Weights | None) -> None:
        self.names = _keys_of(sent, model)
        if state is None:
            state = {} if model is None else model.state_dict(keep_vars=True)
        self._shapes = {name: value.shape for name, value in sent.items()}
        self._inside, self._sent = {}, {name: _kind(value.dtype) for name, value in sent.items()}
        with gathered() as problems:
            for name, key in self.names.items():
                array, own = sent[name], state.get(key, sent[name])
                self._inside[key] = _kind(torch.int64 if is_counter(key) else _wide(own.dtype))
                if not nn.parameter.is_lazy(own) and own.shape != array.shape:
                    shapes = f"{list(array.shape)}, and {list(own.shape)} in the model"
                    raise SetupError(f"{name!r} has shape {shapes}; {_REMEDY}")
                if own.is_floating_point() and not array.is_floating_point():
                    raise SetupError(f"the global array {name!r} is {array.dtype}; {NUMBERS}")
            if not any(kind.is_floating_point() for kind in self._inside.values()):
                problems.append(f"the global arrays hold no floating-point weights; {NUMBERS}")

    def fits(self, sent: Weights) -> bool:
        return [*self._shapes.items()] == [(name, value.shape) for name, value in sent.items()]

    def note_dtypes(self, sent: Weights) -> None:
        """A strategy that is only watched may send other dtypes than it began with."""
        self._sent = {name: _kind(value.dtype) for name, value in sent.items()}

    def inward(self, arrays: Weights) -> Weights:
        return conform({key: arrays[name] for name, key in self.names.items()}, self._inside)

    def outward(self, weights: Weights) -> Weights:
        arrays = {}
        for name, key in self.names.items():
            value, dtype = weights[key], self._sent[name].dtype
            if dtype == torch.float16:
                value = value.float().clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
            arrays[name] = value.to(dtype) if value.is_floating_point() else value
        return arrays

    def widened(self, reply: Reply) -> Reply:
        """Recode a reply's arrays that are in the dtype that went out, or in float16 or float32."""
        arrays = dict(reply.arrays)
        for name, key in self.names.items():
            if (kind := self._other_kind(name, arrays)) is not None:
                like = {key: kind.expand(self._shapes[name])}
                try:
                    values = Reply(arrays={key: arrays[key]}).weights(like)
                except MalformedError as fault:
                    return Reply(fault=str(fault))
                arrays[key] = encode(conform(values, {key: self._inside[key]})[key])
        return replace(reply, arrays=arrays)

    def _other_kind(self, name: str, arrays: Mapping[str, bytes]) -> Tensor | None:
        key = self.names[name]
        inside, header = self._inside[key], arrays.get(key, b"")[:_HEADER_BYTES]
        for kind in (self._sent[name], *(_FLOATS if inside.is_floating_point() else ())):
            if kind.dtype != inside.dtype and repr(kind.numpy().dtype.str).encode() in header:
                return kind
        return None


def _kind(dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=dtype)


_FLOATS = _kind(torch.float16), _kind(torch.float32)


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(_wide(tensor.dtype))


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def _keys_of(sent: Weights, model: nn.Module | None) -> dict[str, str]:
    if list(sent) == [str(index) for index in range(len(sent))] and sent:
        arrays = list(sent.values())
        keys = guessed_keys(arrays) if model is None else listed_keys(arrays, model)
        return dict(zip(sent, keys, strict=True))
    if model is None:
        return {name: name for name in sent}
    try:
        matched = match_keys(sent, model)
    except SetupError as error:
        raise SetupError(*(f"{problem}; {_REMEDY}" for problem in error.problems)) from None
    return {name: matched[name] for name in sent}
