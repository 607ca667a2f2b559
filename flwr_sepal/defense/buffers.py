"""Bound the tensors that are not trained: running statistics, constants and counters."""

import math
from collections.abc import Collection, Mapping
from statistics import median_low

import torch
from torch import Tensor

from flwr_sepal.defense.anchors import Anchor, within
from flwr_sepal.nn.weights import Weights, is_statistic, is_variance

_SLACK = 3.0  # times the usual
_SMALL = 0.25  # units


class Buffer:
    """What the nodes sent for one such tensor. `changes` holds each one's root mean square.

    The unit is a channel's deviation for running statistics, and else the tensor's own size.
    """

    def __init__(
        self, key: str, model: Weights, sent: Mapping[int, Tensor], anchor: Anchor | None
    ) -> None:
        self._key, self._origin, self._sent = key, model[key], sent
        self._start, self._unit = self._level(model[key]), _unit(model, key)
        self._remembered = anchor
        self._free = _SMALL if is_statistic(key) else 0.0  # a constant must not drift
        self.changes = {node: _rms(self._change(node)) for node in sent}

    def median(self, nodes: Collection[int]) -> float:
        sizes = [self.changes[node] for node in nodes]
        return self._anchor(sizes).median(sizes)

    def anchor_after(self, voters: Collection[int]) -> Anchor:
        sizes = [self.changes[node] for node in voters]
        return self._anchor(sizes).after(sizes, _SMALL)

    def bound(self, voters: Collection[int], rooms: Mapping[int, float]) -> dict[int, Tensor]:
        """Return a new value for each node whose own is out of bounds.

        A change is first shortened. One that then lies far from the voters' median is drawn to
        it, the closer the farther it was. Larger nodes take more steps, and get more room.
        """
        if not any(self.changes[node] for node in rooms):
            return {}
        sizes = [self.changes[node] for node in voters]
        limit = self._anchor(sizes).usual(sizes, _SLACK)
        factors = {n: within(self.changes[n], max(self._free, limit * rooms[n])) for n in rooms}
        stack = torch.stack([self._change(node) * factors[node] for node in voters])
        middle = (stack.median(0).values - stack.neg().median(0).values) / 2
        radius = max(_SMALL, _SLACK * median_low(_rms(row - middle) for row in stack))
        bounded = {}
        for node, room in rooms.items():
            change = self._change(node)
            pull = within(_rms(change - middle), radius + limit * (room - 1)) ** 2
            if min(pull, factors[node]) < 1:
                bounded[node] = self._value(middle.lerp(change * factors[node], pull))
        return bounded

    def _anchor(self, sizes: Collection[float]) -> Anchor:
        """Statistics that were never estimated say nothing of the size to expect."""
        if self._remembered:
            return self._remembered
        blank = self._free and self._origin.unique().numel() == 1
        return Anchor(median_low(sizes) if blank else self._free)

    def _level(self, value: Tensor) -> Tensor:
        return value.double().sqrt() if is_variance(self._key) else value.double()

    def _change(self, node: int) -> Tensor:
        return (self._level(self._sent[node]) - self._start) / self._unit

    def _value(self, change: Tensor) -> Tensor:
        level = self._start + change * self._unit
        value = level.square() if is_variance(self._key) else level
        return (value if self._origin.is_floating_point() else value.round()).to(self._origin.dtype)


def _rms(values: Tensor) -> float:
    return float(values.norm()) / math.sqrt(max(1, values.numel()))


def _unit(model: Weights, key: str) -> Tensor | float:
    variance = key.replace("running_mean", "running_var")
    if is_variance(variance) and variance in model:
        values = model[variance].double()
        return (values + 0.01 * values.mean() + 1e-5).sqrt()  # a dead channel has no variance
    return _rms(model[key].double()) or 1.0
