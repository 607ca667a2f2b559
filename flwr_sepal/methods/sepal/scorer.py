"""The fitted part of the defense. ``python -m benchmarks.population fit`` writes its file."""

from collections.abc import Mapping
from functools import cache, cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

FILE = Path(__file__).with_name("scorer.json")


class Trees(BaseModel):
    """Complete binary trees of one depth, a row for each, whose leaves add up to a score.

    Branch i compares one of the `columns` with its one of the `cuts`. Up to the cut it leads to
    2i + 1, and over it to 2i + 2. The leaves are numbered after the branches.
    """

    columns: list[list[int]]
    cuts: list[list[float]]
    leaves: list[list[float]]

    @cached_property
    def _arrays(self) -> tuple[NDArray[np.int64], NDArray[np.float64], NDArray[np.float64]]:
        return np.array(self.columns), np.array(self.cuts), np.array(self.leaves)

    def scores(self, rows: NDArray[np.float64]) -> NDArray[np.float64]:
        """What could not be measured scores lowest."""
        columns, cuts, leaves = self._arrays
        trees, branches = np.arange(len(cuts)), cuts.shape[1]
        places = np.zeros((len(rows), len(trees)), int)
        for _ in range(branches.bit_length()):
            values = np.take_along_axis(rows, columns[trees, places], 1)
            places = 2 * places + 1 + (values > cuts[trees, places])
        return np.where(np.isnan(rows).any(1), -np.inf, leaves[trees, places - branches].sum(1))


class Scorer(BaseModel):
    """The log-odds that a lead is a trigger, and the evidence that each step needs."""

    follow: float
    """To be tested again on the next round."""
    repeat: float
    """To count as the first sighting, if a fresh round repeats the lead."""
    suspect: float
    """To mark its nodes as suspected."""
    exclude: float
    """To exclude its nodes, in a round that repeats it."""
    two_class_margin: float
    """What a score loses with two classes, where holding much of one looks like a trigger."""
    features: list[str]
    trees: Trees

    def score(self, features: Mapping[str, float]) -> float:
        (score,) = self.trees.scores(np.array([[features[name] for name in self.features]]))
        return float(score) - self.two_class_margin * features["two-classes"]


@cache
def shipped() -> Scorer:
    return Scorer.model_validate_json(FILE.read_bytes())
