"""Fit the default defense's scorer and its thresholds to the stored measurements."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.ensemble import HistGradientBoostingClassifier

from benchmarks.store import RECORDS
from flwr_sepal.methods.sepal.scorer import Scorer, Trees

FILE = RECORDS / "calibration-leads.npz"

EXCLUDING, SUSPECTING, REPEATING = 0.02, 0.10, 0.40
"""The shares of calibration's clean federations that may reach each threshold."""
TWO_CLASS_EXCLUDING = 0.01
"""The same with two classes, where a wrong exclusion can take one of them away."""
FOLLOWING = 0.3
"""The share of their leads that is followed."""

_DEPTH, _FALSE_ALARM_COST = 4, 3.0
_BOOSTING = {"max_iter": 300, "learning_rate": 0.06, "min_samples_leaf": 100, "max_features": 0.3}
_BOOSTING |= {"l2_regularization": 50, "early_stopping": False, "random_state": 0}
_FREE = {"smoothness", "model-reaction", "reversed-reaction", "suspects", "bystanders", "length"}
_FREE |= {"disagreement", "skew"}
_CLEARING = {"runner-up", "richness", "richness-correlation", "two-classes"}
"""These can only lower a score, and those that are not free only raise it. That carries over better
to other architectures."""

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
    models: NDArray[np.str_]
    previous: NDArray[np.int64]
    precision: Column
    on_target: NDArray[np.bool_]

    @classmethod
    def load(cls) -> Self:
        with np.load(FILE) as arrays:
            return cls(**{**arrays, "features": arrays["features"].astype(np.float64)})

    def save(self) -> None:
        halves = self.features.clip(-6e4, 6e4).astype(np.float16)
        arrays: dict[str, Any] = vars(self) | {"features": halves}
        np.savez_compressed(FILE, **arrays)

    def worst(self, values: Column, among: NDArray[np.bool_], attacked: bool = False) -> Column:
        """Return each clean federation's highest value, or each attacked one's on attackers."""
        values = np.where((self.precision >= 0.75) | (not attacked), values, -np.inf)
        numbers = [each for each in np.unique(self.draws[among]) if each % 2 == attacked]
        return np.array([values[self.draws == number].max() for number in numbers])

    def evidence(self, scores: Column) -> tuple[Column, Column]:
        """Return each row's running mean, as the defense keeps it, and the one before it."""
        now = scores.copy()
        for row in np.flatnonzero(self.previous >= 0):
            now[row] = (now[self.previous[row]] + scores[row]) / 2
        return now, np.where(self.previous >= 0, now[self.previous], -np.inf)


def _boost(leads: Leads, rows: NDArray[np.bool_]) -> Trees:
    """Each attacked federation weighs the same. Leads that are half right are left out."""
    true, false = rows & (leads.precision >= 0.75) & leads.on_target, rows & (leads.precision == 0)
    weights = true / np.bincount(leads.draws, true).clip(4)[leads.draws]
    weights = weights / weights.sum() + _FALSE_ALARM_COST * false / false.sum()
    used = true | false
    signs = [0 if name in _FREE else -1 if name in _CLEARING else 1 for name in leads.names]
    booster = HistGradientBoostingClassifier(max_depth=_DEPTH, monotonic_cst=signs, **_BOOSTING)
    booster.fit(leads.features[used], true[used], weights[used] / weights[used].mean())
    columns, cuts, leaves = [], [], []
    for (tree,) in booster._predictors:  # scikit-learn has no public way to read these trees
        nodes, heap = tree.nodes, [0]
        for place in range(2**_DEPTH - 1):
            node = nodes[heap[place]]
            heap += [heap[place]] * 2 if node["is_leaf"] else [node["left"], node["right"]]
        branches, ends = nodes[heap[: 2**_DEPTH - 1]], nodes[heap[2**_DEPTH - 1 :]]
        columns.append(branches["feature_idx"].tolist())
        cuts.append(branches["num_threshold"].round(4).tolist())
        leaves.append(ends["value"].round(4).tolist())
    return Trees(columns=columns, cuts=cuts, leaves=leaves)


def fit(leads: Leads) -> tuple[Scorer, float]:
    """Return the scorer, and the share of attacked federations in which it would exclude attackers.

    Thresholds and that share come from cross-validation, in which each architecture is scored by
    trees that never saw it.
    """
    scores, folds = np.zeros(len(leads.draws)), leads.models
    for fold in np.unique(folds):
        scores[folds == fold] = _boost(leads, folds != fold).scores(leads.features[folds == fold])

    # Two-class tasks get a margin of their own, so that the stated rate holds for each kind.
    two = leads.features[:, leads.names.tolist().index("two-classes")] == 1
    repeat = _threshold(leads.worst(leads.evidence(scores)[0], ~two), REPEATING)

    def repeated(scores: Column) -> Column:
        now, earlier = leads.evidence(scores)
        return np.where(earlier >= repeat, now, -np.inf)

    exclude = _tail(leads.worst(repeated(scores), ~two), EXCLUDING)
    margin = max(0.0, _tail(leads.worst(repeated(scores), two), TWO_CLASS_EXCLUDING) - exclude)
    scores -= margin * two
    suspect = _threshold(leads.worst(leads.evidence(scores)[0], ~two), SUSPECTING)
    scorer = Scorer(
        follow=_threshold(scores[(leads.draws % 2 == 0) & ~two], FOLLOWING),
        repeat=repeat,
        suspect=min(exclude, suspect),
        exclude=exclude,
        two_class_margin=round(margin, 2),
        features=leads.names.tolist(),
        trees=_boost(leads, leads.draws >= 0),
    )
    caught = leads.worst(repeated(scores), leads.draws >= 0, attacked=True) >= exclude
    return scorer, float(caught.mean())


def _threshold(values: Column, share: float) -> float:
    return round(float(np.quantile(values, 1 - share, method="higher")) + 0.01, 2)


def _tail(worst: Column, share: float) -> float:
    """Too few federations reach so far for a quantile, so their tail is taken to be exponential."""
    start = _threshold(worst, SUSPECTING)
    scale = float((worst[worst > start] - start).mean())
    return round(start + scale * math.log(SUSPECTING / share), 2)
