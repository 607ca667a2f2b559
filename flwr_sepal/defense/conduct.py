"""Tell updates that descend a loss from those that climb it, with no data.

Training is a restoring force. When the global model moves by s, the update u of a node that
descends a convex loss changes so that <u' - u, s> <= 0, however unusual the node's data. Reversed
updates show the opposite sign. Networks are not convex and updates are noisy, so the cosine of
that pair is summed over rounds. All vectors here are sketches.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from statistics import median_high, median_low
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

CLEAR = 0.1
"""A cosine that is no accident of sketching or of noise."""

_STRONG = 0.3  # a cosine
_FADING, _MOST_A_ROUND = 0.8, 0.2  # so that an accusation takes three rounds of climbing
_LOWEST, _CLIMBING, _DOUBTED, _IGNORED, _ACCUSED = -0.15, 0.05, 0.17, 0.3, 0.45  # sums of cosines
_LEAST_WEIGHT = 0.01


def cosine(first: Tensor, second: Tensor) -> float:
    return float(functional.cosine_similarity(first.double(), second.double(), dim=0, eps=1e-12))


@dataclass(frozen=True)
class Conduct:
    """A node's latest direction and length, and the model that it answered."""

    direction: Tensor
    position: Tensor
    length: float
    climb: float = 0.0
    """The fading sum of the cosines. Its floor keeps a good past from hiding a bad present."""
    accused: bool = False
    """Whether its latest update was refused for climbing. It must then stop to be cleared."""
    resists: bool = False
    """Whether it holds the other class of two. Such a node opposes the rest as a reversed one does.
    But it pushed harder when the model moved against it, and has kept its direction since."""

    def after(self, direction: Tensor, position: Tensor, length: float, binary: bool) -> Self:
        """`binary` says that the model has one or two outputs."""
        step = position - self.position
        response = cosine(direction - self.direction, step)
        climb = max(_LOWEST, _FADING * self.climb + min(response, _MOST_A_ROUND))
        opposed = binary and cosine(self.direction, step) < -_STRONG
        harder = cosine(length * direction - self.length * self.direction, step) < -CLEAR
        resists = (self.resists or (opposed and harder)) and cosine(
            direction, self.direction
        ) > _STRONG
        climb = min(climb, 0.0) if resists else climb
        return type(self)(direction, position, length, climb, self.accused, resists)

    def discounting(self, push: Tensor) -> Self:
        """Leave out the node's own part of a step. Its noise would look like a restoring force."""
        return replace(self, position=self.position + push)

    @property
    def climbs(self) -> bool:
        return self.climb > _CLIMBING


@dataclass(frozen=True)
class Standing:
    """How an update stands with the round's others."""

    weight: float
    """The share of its example count that it keeps."""
    supported: bool
    """Whether the others point its way."""
    reversed: bool
    """Whether it has climbed for so long that it may be told so."""


def standings(conducts: Mapping[int, Conduct], absent: Iterable[Conduct]) -> dict[int, Standing]:
    """Weigh each node by how much more it climbs than the median node, the `absent` included.

    Honest nodes climb too while a new network leaves the saddle that it starts on, but they do so
    together. And while reversed and honest updates cancel, the model stands still and shows
    nothing, so a node that opposes a united majority is set aside until it is seen to restore.
    """
    common = max(0.0, median_high(each.climb for each in (*conducts.values(), *absent)))
    excess = {node: each.climb - common for node, each in conducts.items()}
    peers = [node for node in conducts if excess[node] < _DOUBTED] or list(conducts)
    agreement = _agreements({node: each.direction for node, each in conducts.items()}, peers)
    unity = median_low(agreement[peer] for peer in peers)
    found = {}
    for node, conduct in conducts.items():
        agrees = agreement[node] > CLEAR
        accused = excess[node] > (_CLIMBING if conduct.accused else _ACCUSED)
        weight = (_IGNORED - excess[node]) / (_IGNORED - _DOUBTED)
        if agrees and unity > -CLEAR and not accused:
            weight = 1.0
        untested = common < _CLIMBING and conduct.climb >= 0 and not conduct.resists
        if min(-agreement[node], unity) > CLEAR and untested:
            weight = 0.0
        weight = min(max(weight, _LEAST_WEIGHT), 1.0)
        found[node] = Standing(weight, agrees and weight == 1, accused and not agrees)
    return found


def _agreements(directions: Mapping[int, Tensor], peers: list[int]) -> dict[int, float]:
    """Return each direction's median cosine with those of the other peers."""
    rows = torch.stack(list(directions.values())) @ torch.stack([directions[p] for p in peers]).T
    return {
        node: median_high([c for peer, c in zip(peers, row, strict=True) if peer != node] or [0.0])
        for node, row in zip(directions, rows.tolist(), strict=True)
    }
