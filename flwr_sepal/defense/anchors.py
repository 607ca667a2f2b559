"""The usual size of a change: the round's median, kept in check by earlier rounds."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from statistics import median_low
from typing import Self

_HONEST_SHARE = 0.2  # the least that the threat model leaves
_NEAR = 4.0  # a ratio of sizes
_FALL = 0.8  # in a round


@dataclass(frozen=True)
class Anchor:
    """A size that rises only when more than four fifths of the nodes exceed it.

    So the honest nodes are enough to hold it against all others.
    """

    level: float
    peak: float | None = None
    """The highest level so far. It limits the rounds in which no honest node takes part."""

    def centre(self, sizes: Collection[float]) -> float:
        """Return the size nearest the level that a fifth reach and a fifth do not exceed."""
        ordered, fringe = sorted(sizes), math.ceil(_HONEST_SHARE * len(sizes)) - 1
        return min(max(self.level, ordered[fringe]), ordered[-1 - fringe])

    def median(self, sizes: Collection[float]) -> float:
        """Return the median, unless a majority has raised it far above the centre."""
        return min(median_low(sizes), _NEAR * self.centre(sizes))

    def usual(self, sizes: Collection[float], slack: float = 1.0) -> float:
        """Return the median times `slack`, as far as the centre and the peak allow."""
        return min(slack * median_low(sizes), self.ceiling(sizes))

    def ceiling(self, sizes: Collection[float]) -> float:
        """Return the most that the centre and the peak allow a usual size to be."""
        return _NEAR * min(self.centre(sizes), self.peak or math.inf)

    def capped(self, size: float) -> float:
        """Return a size, as far as the peak allows."""
        return min(size, _NEAR * (self.peak or self.level))

    def after(self, sizes: Collection[float], least_peak: float) -> Self:
        """Follow a round's accepted sizes. Toward their median, the level sinks only slowly."""
        centre = self.centre(sizes)
        level = min(centre, max(self.usual(sizes), _FALL * centre), self.ceiling(sizes))
        return type(self)(level, max(level, self.peak or least_peak))


def spread(sizes: Collection[float]) -> float:
    """Return the median over the lower quartile, on which large sizes have little effect."""
    return median_low(sizes) / sorted(sizes)[(len(sizes) - 1) // 4]


def within(size: float, limit: float) -> float:
    """Return the factor that brings a size down to a limit."""
    return limit / size if size > limit else 1.0
