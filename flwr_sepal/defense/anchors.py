"""The usual size of a change: the round's median, kept in check by earlier rounds."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from statistics import median_low
from typing import Self

_HONEST_SHARE = 0.2  # the least that the threat model leaves
_NEAR, _FAR = 4.0, 16.0  # ratios of sizes
_RISE, _FALL = 2.0, 0.9  # of the peak, in a round


@dataclass(frozen=True)
class Anchor:
    """The size to expect. Until a round has been accepted, it comes from the model."""

    expected: float
    peak: float | None = None
    """The fading maximum of earlier rounds, so that a learning rate can fall and rise again."""

    def centre(self, sizes: Collection[float]) -> float:
        """Return the size nearest to the expected one, by ratio, that a fifth of the nodes reach
        and a fifth do not exceed. The honest nodes are enough to hold it against all others."""
        fringe = math.ceil(_HONEST_SHARE * len(sizes)) - 1
        inner = sorted(sizes)[fringe : len(sizes) - fringe]
        return min(inner, key=lambda size: abs(math.log((size + 1e-30) / (self.expected + 1e-30))))

    def vote(self, sizes: Mapping[int, float]) -> tuple[float, list[int]]:
        """Return the usual size, and the nodes whose median it is.

        Sizes far from the centre, or well above the past, have no vote.
        """
        centre = self.centre(sizes.values())
        ceiling = min(_FAR * self._held(centre), _NEAR * (self.peak or math.inf))
        top = ceiling if centre <= ceiling else _FAR * centre
        voters = [node for node, size in sizes.items() if centre / _FAR <= size <= top]
        return min(median_low(sizes[node] for node in voters), ceiling), voters

    def after(self, sizes: Mapping[int, float]) -> Self:
        """Follow a round's accepted sizes. A majority can only double the peak."""
        centre, (usual, _) = self.centre(sizes.values()), self.vote(sizes)
        middle = median_low(size for size in sizes.values() if size >= centre / _FAR)
        near = median_low(s for s in sizes.values() if centre / _FAR <= s <= _NEAR * centre)
        peak = max(usual, _FALL * (self.peak or 0), min(middle, _RISE * (self.peak or 0)))
        return type(self)(min(middle, self._held(near), peak), peak)

    def _held(self, size: float) -> float:
        """A few nodes must not drag the anchor down, or they could stop the others."""
        return size if self.peak is None else max(size, self.expected)
