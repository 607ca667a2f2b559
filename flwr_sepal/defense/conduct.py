"""Tell updates that descend a loss from those that climb it, with no data and no majority.

Training is a restoring force. When the global model moves by s, the update u of a node that
descends a convex loss changes so that <u' - u, s> <= 0, however unusual the node's data. Reversed
updates show the opposite sign. Networks are not convex and updates are noisy, so the cosine of
that pair is summed over rounds. All vectors here are sketches.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median_high, median_low
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

_NEWEST = 0.3  # the latest update's part in a running mean
_FADING, _DRIFT = 0.8, 0.03
_RESTORING, _DOUBTED, _IGNORED, _ACCUSED = -0.15, 0.1, 0.3, 0.7  # sums of cosines
_TURNED = -0.2
_CLEAR, _APART = 0.1, 0.25
LEAST_WEIGHT = 0.01


@dataclass(frozen=True)
class Conduct:
    """Running means of a node's directions, and of the models that it was sent."""

    direction: Tensor
    position: Tensor
    climb: float = 0.0
    """The fading sum of the cosines."""
    turned: bool = False
    """Whether the latest update went against the earlier ones, as it does after an overshoot."""

    def after(self, direction: Tensor, position: Tensor) -> Self:
        """Add an update. One that turns about starts the means afresh, but clears no doubt."""
        if _cosine(direction, self.direction) < _TURNED:
            return type(self)(direction, position, max(0.0, self.climb), turned=True)
        cosine = _cosine(direction - self.direction, position - self.position)
        return type(self)(
            self.direction.lerp(direction, _NEWEST),
            self.position.lerp(position, _NEWEST),
            max(2 * _RESTORING, _FADING * self.climb + cosine - _DRIFT),
        )

    def discounting(self, push: Tensor) -> Self:
        """Leave out the node's own part of a step. Its noise would look like a restoring force."""
        return replace(self, position=self.position + push)

    @property
    def restores(self) -> bool:
        return self.climb <= _RESTORING

    @property
    def climbs(self) -> bool:
        return self.climb >= _ACCUSED


def _cosine(first: Tensor, second: Tensor) -> float:
    return float(functional.cosine_similarity(first.double(), second.double(), dim=0, eps=1e-12))


@dataclass(frozen=True)
class Standing:
    """How an update stands with the round's others."""

    weight: float
    """The share of its example count that it keeps."""
    supported: bool
    """Whether the others point its way."""
    disputed: bool
    """Whether there is a sign against it, too weak to set it aside."""


def standings(directions: Tensor, conducts: Sequence[Conduct]) -> list[Standing]:
    """An update's agreement is its median cosine with those that do not climb.

    While reversed and honest updates cancel, the model stands still and shows nothing. So a node
    that opposes a majority is set aside until it is seen to restore, which takes a round.
    """
    sums = torch.tensor([conduct.climb for conduct in conducts])
    weights = ((_IGNORED - sums) / (_IGNORED - _DOUBTED)).clamp(LEAST_WEIGHT, 1).tolist()
    peers = [index for index, weight in enumerate(weights) if weight >= max(weights) / 2]
    agreements = [
        median_high([row[peer] for peer in peers if peer != index] or [0.0])
        for index, row in enumerate((directions @ directions.T).tolist())
    ]
    majority = median_low(agreements[peer] for peer in peers)
    overshot = 2 * sum(conduct.turned for conduct in conducts) > len(conducts)
    found = []
    for conduct, weight, agreement in zip(conducts, weights, agreements, strict=True):
        if not conduct.restores and min(-agreement, majority) > _CLEAR:
            weight = LEAST_WEIGHT
        apart = majority > _CLEAR and agreement < _APART * majority
        disputed = weight < 1 or apart or overshot or conduct.turned
        found.append(Standing(weight, agreement > 0, disputed))
    return found
