"""Fit the default defense's scorer and its thresholds to the stored measurements."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from benchmarks.store import RECORDS
from flwr_sepal.methods.sepal.scorer import Scorer, Term
from flwr_sepal.nn.runtime import seeded

FILE = RECORDS / "calibration-leads.npz"

EXCLUDING, SUSPECTING, REPEATING = 0.01, 0.10, 0.40
"""The shares of calibration's clean federations that may reach each threshold."""
FOLLOWING = 0.3
"""The share of their leads that is followed."""

_MODELS, _STEPS, _FOLDS = 3, 150, 5
_PENALTY, _FALSE_ALARM_COST, _FORGIVENESS = 0.003, 3.0, 0.7

Column = NDArray[np.float64]


@dataclass(frozen=True)
class Leads:
    """A row for each time that a lead was measured, in order.

    `previous` is the row that it repeats, or -1. `precision` is the share of attackers among its
    nodes, and `on_target` says whether it named their class.
    """

    names: NDArray[np.str_]
    features: Column
    draws: NDArray[np.int64]
    previous: NDArray[np.int64]
    precision: Column
    on_target: NDArray[np.bool_]

    @classmethod
    def load(cls) -> Self:
        with np.load(FILE) as arrays:
            return cls(**{**arrays, "features": arrays["features"].astype(np.float64)})

    def save(self) -> None:
        arrays: dict[str, Any] = vars(self) | {"features": self.features.astype(np.float16)}
        np.savez_compressed(FILE, **arrays)

    def worst(self, values: Column, attacked: bool = False) -> Column:
        """Return each clean federation's highest value, or each attacked one's on attackers."""
        values = np.where((self.precision >= 0.75) | (not attacked), values, -np.inf)
        numbers = [each for each in np.unique(self.draws) if each % 2 == attacked]
        return np.array([values[self.draws == number].max() for number in numbers])

    def evidence(self, scores: Column) -> tuple[Column, Column]:
        """Return each row's running mean, as the defense keeps it, and the one before it."""
        now = scores.copy()
        for row in np.flatnonzero(self.previous >= 0):
            now[row] = (now[self.previous[row]] + scores[row]) / 2
        return now, np.where(self.previous >= 0, now[self.previous], -np.inf)


def _regress(leads: Leads, rows: NDArray[np.bool_]) -> Scorer:
    """Each attacked federation weighs the same. Many of its true leads are too faint to tell, so
    the loss on those is bounded (generalized cross-entropy)."""
    features, draws = leads.features[rows], leads.draws[rows]
    true = ((leads.precision >= 0.75) & leads.on_target)[rows]
    weights = torch.tensor(true / np.bincount(draws, true).clip(4)[draws]).float()
    false = torch.tensor(leads.precision[rows] == 0)
    low, high = np.quantile(features, [0.01, 0.99], 0)
    bounded = features.clip(low, high)
    mean, deviation = bounded.mean(0), bounded.std(0) + 1e-9
    inputs = torch.tensor((bounded - mean) / deviation).float()
    with seeded("fit"):
        own = (0.05 * torch.randn(len(mean), _MODELS)).requires_grad_()
    shared, biases = (
        torch.zeros(len(mean), 1).requires_grad_(),
        torch.zeros(_MODELS).requires_grad_(),
    )
    optimizer = torch.optim.Adam([own, shared, biases], 0.05)
    for _ in range(_STEPS):
        odds = (inputs @ (own + shared) + biases).logsumexp(1)
        missed = (1 - (_FORGIVENESS * functional.logsigmoid(odds)).exp()) / _FORGIVENESS
        loss = weights @ missed / weights.sum() + _PENALTY * (
            own.square().sum() + shared.square().sum()
        )
        optimizer.zero_grad()
        (loss + _FALSE_ALARM_COST * functional.softplus(odds[false]).mean()).backward()
        optimizer.step()
    slopes = (own + shared).detach().numpy() / deviation[:, None]
    terms = {
        str(name): Term(low=round(a, 3), high=round(b, 3), weights=row.round(4).tolist())
        for name, a, b, row in zip(leads.names, low, high, slopes, strict=True)
    }
    offsets = (biases.detach().numpy() - mean @ slopes).round(4).tolist()
    return Scorer(terms=terms, biases=offsets, follow=0, repeat=0, suspect=0, exclude=0)


def fit(leads: Leads) -> tuple[Scorer, float]:
    """Return the scorer, and the share of attacked federations in which it would exclude attackers.

    Thresholds and that share come from scores of federations that the scoring model was not
    fitted to, by cross-validation.
    """
    scores, folds = np.zeros(len(leads.draws)), leads.draws // 2 % _FOLDS
    for fold in range(_FOLDS):
        scores[folds == fold] = _regress(leads, folds != fold).scores(leads.features[folds == fold])

    def threshold(values: Column, share: float) -> float:
        return round(float(np.quantile(values, 1 - share, method="higher")) + 0.01, 2)

    now, earlier = leads.evidence(scores)
    repeat = threshold(leads.worst(now), REPEATING)
    repeated = np.where(earlier >= repeat, now, -np.inf)
    # Too few federations reach so far for a quantile, so their tail is taken to be exponential.
    worst = leads.worst(repeated)
    start = threshold(worst, SUSPECTING)
    exclude = round(
        start + float((worst[worst > start] - start).mean()) * math.log(SUSPECTING / EXCLUDING), 2
    )
    levels = {
        "follow": threshold(scores[leads.draws % 2 == 0], FOLLOWING),
        "repeat": repeat,
        "suspect": min(exclude, threshold(leads.worst(now), SUSPECTING)),
        "exclude": exclude,
    }
    caught = float((leads.worst(repeated, attacked=True) >= exclude).mean())
    return _regress(leads, folds >= 0).model_copy(update=levels), caught
