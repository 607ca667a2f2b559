"""AlignIns (Xu, Zhang and Hu, 2025)."""

import torch
from pydantic import PositiveFloat
from torch import Tensor

from flwr_sepal import Defense, Round, Verdict
from flwr_sepal.toolkit import Fraction, clipped, cosines, flatten, median_norm


def sign_agreement(changes: Tensor, share: float) -> Tensor:
    """Return how often each update has the majority's sign, over its own largest coordinates."""
    majority = changes.sign().sum(0).sign()
    top = changes.abs().topk(max(1, round(share * changes.shape[1])), sorted=False).indices
    return (changes.gather(1, top).sign() == majority[top]).double().mean(1)


def deviation(scores: Tensor) -> Tensor:
    """Return each score's distance from the median, in standard deviations."""
    return (scores - scores.quantile(0.5)).abs() / scores.std(correction=0).clamp_min(1e-12)


class AlignIns(Defense):
    """Keep updates whose direction and signs are both typical, then clip them."""

    top_share: Fraction = 0.3
    """The share of each update's coordinates whose signs are compared."""
    radius: PositiveFloat = 1.0
    """How many standard deviations from the median a score may lie."""

    def judge(self, round: Round) -> list[Verdict]:
        model = flatten(round.model, round.bench.parameter_keys)
        direction = deviation(cosines(round.changes, model[None])[:, 0])
        scores = torch.maximum(direction, deviation(sign_agreement(round.changes, self.top_share)))
        typical = scores <= self.radius + 1e-9
        bound = median_norm(round.changes[typical]) if typical.any() else 0.0
        return [
            clipped(change, bound, 1.0) if keep else Verdict(False, "unusual direction", score)
            for change, keep, score in zip(round.changes, typical, scores.tolist(), strict=True)
        ]
