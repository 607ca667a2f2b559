"""Tell a trigger from an ordinary feature by how updates react to it.

Every function returns a score that is above zero for a trigger. The weights come from a logistic
fit to patterns recovered in attacked and in clean runs; docs/defenses.md describes them.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

Column = NDArray[np.float64]

NONE = -math.inf
_PATCH = 0.85  # the concentration of a patch; more tells nothing
_INFLATED = 0.8
_WITNESS, _BYSTANDER = 0.4, 0.25  # of the level
_USUAL_CONTRAST, _SCATTER_ALLOWED = 7.0, 0.3
_HABIT_MARGIN = 0.25


def _correlation(first: Column, second: Column) -> float:
    first, second = first - first.mean(), second - second.mean()
    return float(first @ second / (np.linalg.norm(first) * np.linalg.norm(second) + 1e-9))


@dataclass(frozen=True)
class Testimony:
    """One row for each update that a pattern was replayed on. See `Reaction` for the last five."""

    rounds: Column
    nodes: Column
    gains: Column
    strays: Column
    richness: Column
    inflated: Column
    habit: Column

    def __getitem__(self, rows: NDArray[np.bool_]) -> Self:
        return type(self)(*(column[rows] for column in vars(self).values()))

    def __len__(self) -> int:
        return len(self.gains)

    @property
    def deviations(self) -> Column:
        """Each gain less the mean of its round."""
        _, page, sizes = np.unique(self.rounds, return_inverse=True, return_counts=True)
        return self.gains - (np.bincount(page, self.gains) / sizes)[page]

    @property
    def ordinariness(self) -> float:
        """How closely gain follows richness in the target class, from 0 to 1.

        Attackers can feign richness, and poison itself looks like it. An ordinary feature follows
        it among the bystanders too, and follows what the nodes seemed to hold in earlier rounds.
        """
        deviations, nodes = self.deviations, len(set(self.nodes))
        overall = (nodes * _correlation(deviations, self.richness) + 0.4) / (nodes + 1)
        calm = self.gains < _WITNESS * self.level
        among_calm = (
            _correlation(deviations[calm], self.richness[calm])
            if len(set(self.nodes[calm])) > 3
            else 1
        )
        credible = max(0.0, among_calm) + 0.1 + 1.6 / math.sqrt(len(self))
        habit = np.where(np.isnan(self.habit), self.richness, self.habit)
        lasting = max(0.0, _correlation(deviations, habit)) + _HABIT_MARGIN
        return max(0.7 / nodes, min(overall, math.hypot(credible, 0.35), lasting))

    @property
    def level(self) -> float:
        """The mean gain of the two nodes that react most."""
        order = np.argsort(-self.gains)
        firsts = np.sort(np.unique(self.nodes[order], return_index=True)[1])
        return float(self.gains[order][firsts[:2]].mean())

    @property
    def witnesses(self) -> Self:
        return self[self.gains >= max(1e-3, _WITNESS * self.level)]

    @property
    def contrast(self) -> float:
        """How far the witnesses stand above the scatter among the bystanders, as a logarithm.

        Nodes that do not teach a trigger all ignore it, but each teaches an ordinary feature in
        its own measure. This is zero at the usual divide, and near it with few bystanders.
        """
        height = self.witnesses.gains.mean() / _USUAL_CONTRAST
        calm = self[self.gains < _BYSTANDER * self.level]
        freedom = len(calm) - len(set(calm.rounds))
        scatter = (np.square(calm.deviations).sum() / height**2 + 2) / (freedom + 2)
        return float(np.clip(-0.5 * math.log(scatter), -1, 1))

    @property
    def purity(self) -> float:
        """How much further the updates move toward the target than anywhere else."""
        return max(1e-3, float(self.gains.sum() / (self.strays.sum() + 1e-9)))


def shared(others: Testimony, ordinariness: float, concentration: float, block: bool) -> float:
    """Score a pattern by the updates in which it was not found.

    A `block` hides so much of an image that bystanders scatter whatever it is.
    """
    if not len(others) or len(set(others.witnesses.nodes)) < 2:
        return NONE
    witnesses = others.witnesses
    relative = others.gains / witnesses.gains.mean()
    inflated = witnesses.inflated.mean() > 0.5  # scaling also exaggerates richness
    contrast = others.contrast
    if contrast < 0:
        contrast = 0.0 if block else min(0.0, contrast + _SCATTER_ALLOWED)
    elif len(set(others.rounds)) < 3:  # in the first rounds, ordinary features stand out as much
        contrast = 0.0
    halfway = np.sum((relative > 0.15) & (relative < 0.55))
    return (
        math.log(others.deviations.std() + 0.01)
        + 1.2 * math.log(witnesses.purity)
        - 0.35 * math.log((halfway + 0.5) / (len(witnesses) + 1))
        + (_INFLATED - ordinariness**2 if inflated else -4.3 * ordinariness**2)
        + 1.5 * min(concentration, _PATCH)
        + 0.9 * contrast
        - (2.85 + 2 / math.sqrt(min(len(others), 2 * len(set(others.nodes)))))
    )


def lone(source: Testimony, ordinariness: float, concentration: float, usual_gain: float) -> float:
    """Score a pattern by the one update in which it was found. It must be far stronger."""
    if len(source) != 1 or source.gains[0] <= 0:
        return NONE
    return (
        math.log(source.gains[0] / math.sqrt(max(usual_gain, 1.0)))
        + 0.7 * math.log(source.purity)
        - 2.2 * ordinariness
        + 4.3 * max(0.0, min(concentration, _PATCH) - 0.47)
        + _INFLATED * float(source.inflated[0])
        - 3.7
    )


def hopeless(one_round: Testimony, concentration: float | None) -> bool:
    """Tell from one round's reactions that more rounds would not make a pattern suspect.

    A pattern without a target has no `concentration` to give.
    """
    keenest = one_round[one_round.gains == one_round.gains.max()]
    if concentration is None:
        return bool(keenest.gains[0] < 0.27)
    promise = (
        math.log(one_round.gains.std() + 0.01)
        + 1.2 * math.log(keenest.purity)
        - 2 * max(0.0, _correlation(one_round.gains, one_round.richness)) ** 2
        + 1.5 * min(concentration, _PATCH)
    )
    return promise < 2.6


def classwise(others: Testimony) -> float:
    """Score a patch without a target. Some updates must react to it while others hardly do."""
    if not len(others) or len(set(others.witnesses.nodes)) < 2:
        return NONE
    return min(math.log(others.level / 0.85), math.log(others.witnesses.purity / 2.5))
