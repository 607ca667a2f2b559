"""Norm clipping (Sun et al., 2019)."""

from pydantic import PositiveFloat

from flwr_sepal import Defense, Round, Verdict
from flwr_sepal.toolkit import clipped, median_norm


class NormClip(Defense):
    """Shorten each update to at most a bound."""

    clip_norm: PositiveFloat | None = None
    """The bound. The default, the round's median norm, suits any model."""

    def judge(self, round: Round) -> list[Verdict]:
        bound = self.clip_norm or median_norm(round.changes)
        return [clipped(change, bound) for change in round.changes]
