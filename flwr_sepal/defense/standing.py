"""Estimate the log-odds that each node trains rather than reverses its updates.

Reversing an update negates each of its `Conduct.signs`, and its agreement with the others. So a
node shows either a federation's usual value m of a sign or -m, with some variance v, and a value
x adds about x * m / v to its log-odds. No federation's m is known in advance. It is estimated from
the other nodes, each negated as far as it seems reversed, and that is repeated a few times.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median_high

import torch
from torch import Tensor

from flwr_sepal.defense.conduct import CLEAR, DOUBTED, Conduct

# A column for each of the vote, sharpening, skew, balance, response and agreement.
_WEIGHTS = {
    False: torch.tensor([0.0, 2.2, 1.6, 0.0, 2.8, 2.0]),
    True: torch.tensor([0.0, 1.0, 0.0, 0.0, 1.4, 0.0]),  # sites may hold opposite classes
}
_EXPECTED = torch.tensor([0.0, 0.0, 2.0, 10.0, -3.2])  # log-odds a unit, in any federation
_PRIOR, _NAMED, _SUREST = 1.2, -8.0, 15.0  # log-odds
_FADING, _PASSES = 0.8, 3
_LEAST_VARIANCE, _LEAST_WEIGHT = 0.05**2, 0.01
_SLIGHT = 0.03  # a cosine
_SHARPENING, _RESPONSE = 1, 4  # columns
_FEW = 8  # responses, which show little
_DOUBT = 60.0  # log-odds for a unit of the believed side's mean response


@dataclass(frozen=True)
class Standing:
    """How an update stands with the round's others."""

    evidence: float
    """The log-odds that its node trains, less the prior."""
    moments: Tensor
    """What it adds to the count, the sum and the sum of squares of each sign."""
    weight: float
    """The share of its example count that it keeps."""
    supported: bool
    """Whether the others point its way, or it both sharpens the model and restores."""
    reversed: bool
    """Whether it is so evidently reversed, and has climbed for so long, that it may be told so."""


UNKNOWN = Standing(0.0, torch.zeros(3, 6), 1.0, supported=False, reversed=False)


def moments_after(earlier: Tensor | None, latest: Sequence[Tensor]) -> Tensor:
    total = torch.stack(list(latest)).sum(0)
    return total if earlier is None else total + _FADING * earlier


def inverted(moments: Tensor) -> bool:
    """Tell whether the two camps were mixed up: the signs that hold in any federation speak against
    the believed one. A new network's honest majority can climb too, but it sharpens the model."""
    sums = moments[1, :-1]
    return bool(min(sums[0], sums[1]) < 0 and _PRIOR * sums[0] + sums @ _EXPECTED < 0)


def standings(
    conducts: Mapping[int, Conduct],
    absent: Sequence[float],
    earlier: Tensor | None,
    two_classes: bool,
) -> dict[int, Standing]:
    """Only a node that stands below the median one can lose weight. `absent` holds the evidence of
    those outside the round.

    So whatever a minority sends, half of the nodes count in full, unless their own balance is off.
    """
    present = list(conducts.values())
    signs = torch.tensor([each.signs for each in present])
    known = torch.ones(len(present), 6)
    known[:, -2] = torch.tensor([each.response is not None for each in present])
    directions = torch.stack([each.direction for each in present])
    cosines = directions @ directions.T
    expected = _EXPECTED.clone()
    if two_classes:  # no skew is there to outweigh a misleading response
        expected[_RESPONSE] *= 1 - _concavity(signs)
    evidence = own = signs @ expected + _FADING * torch.tensor([c.evidence for c in present])
    for _ in range(_PASSES):
        beliefs = torch.tanh((evidence + _PRIOR) / 2)
        values = torch.cat([signs, _agreements(cosines, beliefs)[:, None]], 1)
        moments = torch.stack([known, beliefs[:, None] * values, values.square()], 1)
        count, total, squares = (moments_after(earlier, moments.unbind()) - moments).unbind(1)
        usual = total / (count + 1)
        variance = (squares / (count + 1) - usual.square()).clamp_min(0) + _LEAST_VARIANCE
        evidence = own + (values * usual / variance).asinh() @ _WEIGHTS[two_classes]
    evidence = evidence.clamp(-_SUREST, _SUREST)
    bar = min(-_PRIOR, median_high([*evidence.tolist(), *absent]))
    if not two_classes:  # there an honest majority climbs by turns
        bar -= _DOUBT * max(0, _mean_response(moments_after(earlier, moments.unbind())) - _SLIGHT)
    found = {}
    for row, (node, conduct) in enumerate(conducts.items()):
        # The others cannot affect a balance, so against that a node needs no shelter.
        margin = float(evidence[row]) - bar + (bar + _PRIOR) * conduct.imbalance
        sharpens = conduct.sharpening > _SLIGHT
        trains = values[row, -1] > CLEAR or (sharpens and conduct.restores)
        found[node] = Standing(
            float(evidence[row]),
            moments[row],
            weight=max(_LEAST_WEIGHT, math.exp(min(0, 2 * margin))),
            supported=margin >= 0 and bool(trains),
            reversed=margin < _NAMED and conduct.climb > 2 * DOUBTED and not sharpens,
        )
    return found


def _concavity(signs: Tensor) -> float:
    """From 0 to 1, how far the nodes that sharpen are those that climb, as honest ones do while a
    new network leaves its saddle. A reversal negates both signs, so it leaves this as it is."""
    products = signs[:, _SHARPENING] * signs[:, _RESPONSE]
    return max(0, float(products.sum() / products.abs().sum().clamp_min(1e-9)))


def _mean_response(moments: Tensor) -> float:
    """While this shows that the believed side climbs, it may be the wrong one."""
    count, total, _ = moments[:, _RESPONSE].tolist()
    return float(total / (count + _FEW))


def _agreements(cosines: Tensor, beliefs: Tensor) -> Tensor:
    """Return each node's mean cosine with the others, in which one in doubt counts for little."""
    others = beliefs.repeat(len(beliefs), 1).fill_diagonal_(0)
    return (cosines * others).sum(1) / max(1, len(beliefs) - 1)
