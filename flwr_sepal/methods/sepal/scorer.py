"""The fitted part of the defense. ``python -m benchmarks.population fit`` writes its file."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

FILE = Path(__file__).with_name("scorer.json")


class Term(BaseModel):
    """A feature's range in calibration, beyond which it adds no more, and its weights."""

    low: float
    high: float
    weights: list[float]


class Scorer(BaseModel):
    """The log-odds that a lead is a trigger, and the evidence that each step needs.

    A compact patch and a faint pattern that many nodes teach stand out in different ways. So there
    are a few logistic models, one for each of the `biases`, and their odds are added.
    """

    terms: dict[str, Term]
    biases: list[float]
    follow: float
    """To be tested again on the next round."""
    repeat: float
    """To count as the first sighting, if a fresh round repeats the lead."""
    suspect: float
    """To mark its nodes as suspected."""
    exclude: float
    """To exclude its nodes, in a round that repeats it."""

    def score(self, features: Mapping[str, float]) -> float:
        return float(self.scores(np.array([[features[name] for name in self.terms]]))[0])

    def scores(self, rows: NDArray[np.float64]) -> NDArray[np.float64]:
        """Score rows with a column for each term. What could not be measured scores lowest."""
        terms = self.terms.values()
        bounded = rows.clip([term.low for term in terms], [term.high for term in terms])
        odds = np.nan_to_num(bounded @ [term.weights for term in terms] + self.biases, nan=-1e9)
        return np.asarray(np.logaddexp.reduce(odds, axis=1))


@cache
def shipped() -> Scorer:
    return Scorer.model_validate_json(FILE.read_bytes())
