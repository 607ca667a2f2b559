"""Bound the tensors that are not trained: running statistics, constants and counters."""

import math
from collections.abc import Collection, Mapping
from statistics import median_low

import torch
from torch import Tensor

from flwr_sepal.defense.anchors import Anchor
from flwr_sepal.nn.weights import Weights, is_statistic, is_variance

_SLACK = 3.0  # times the usual
_HARMLESS, _FIRST_CHANGE = 0.25, 0.2  # units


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
        self.changes = {node: _rms(self._change(node)) for node in sent}

    def centre(self, nodes: Collection[int]) -> float:
        return self._anchor(nodes).centre([self.changes[node] for node in nodes])

    def anchor_after(self, voters: Collection[int]) -> Anchor:
        return self._anchor(voters).after({node: self.changes[node] for node in voters})

    def bound(self, voters: Collection[int], sizes: Mapping[int, float]) -> dict[int, Tensor]:
        """Return a new value for each node whose own is out of bounds.

        A change is first shortened. One that then lies far from the voters' median is drawn to
        it, the closer the farther it was. Nodes of a greater size take more steps, and get room.
        """
        usual, voters = self._anchor(voters).vote({node: self.changes[node] for node in voters})
        factors = {n: within(self.changes[n], _SLACK * usual * size) for n, size in sizes.items()}
        stack = torch.stack([self._change(node) * factors[node] for node in voters])
        middle = (stack.median(0).values - stack.neg().median(0).values) / 2
        radius = max(_HARMLESS, _SLACK * median_low(_rms(row - middle) for row in stack))
        bounded = {}
        for node, size in sizes.items():
            change = self._change(node)
            pull = within(_rms(change - middle), radius + _SLACK * usual * (size - 1)) ** 2
            if min(pull, factors[node]) < 1:
                bounded[node] = self._value(middle.lerp(change * factors[node], pull))
        return bounded

    def _anchor(self, nodes: Collection[int]) -> Anchor:
        """At first, only statistics are expected to move, unless most nodes have frozen them."""
        if self._remembered:
            return self._remembered
        moves = is_statistic(self._key) and (
            self._origin.unique().numel() == 1  # never estimated, so of no use frozen
            or median_low(self.changes[node] for node in nodes) > 0
        )
        return Anchor(_FIRST_CHANGE * moves)

    def _level(self, value: Tensor) -> Tensor:
        return value.double().sqrt() if is_variance(self._key) else value.double()

    def _change(self, node: int) -> Tensor:
        return (self._level(self._sent[node]) - self._start) / self._unit

    def _value(self, change: Tensor) -> Tensor:
        level = self._start + change * self._unit
        value = level.square() if is_variance(self._key) else level
        return (value if self._origin.is_floating_point() else value.round()).to(self._origin.dtype)


def within(size: float, limit: float) -> float:
    """Return the factor that brings a size down to a limit."""
    return limit / size if size > limit else 1.0


def _rms(values: Tensor) -> float:
    return float(values.norm()) / math.sqrt(max(1, values.numel()))


def _unit(model: Weights, key: str) -> Tensor | float:
    variance = key.replace("running_mean", "running_var")
    if is_variance(variance) and variance in model:
        values = model[variance].double()
        return (values + 0.01 * values.mean() + 1e-5).sqrt()  # a dead channel has no variance
    return _rms(model[key].double()) or 1.0
