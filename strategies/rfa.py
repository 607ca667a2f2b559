"""Robust federated aggregation (Pillutla et al., 2022)."""

import torch
from pydantic import PositiveFloat, PositiveInt

from flwr_sepal import Defense, Round, Verdict


class RFA(Defense):
    """Weight updates so that their mean is the geometric median, by smoothed Weiszfeld steps."""

    steps: PositiveInt = 4
    """Weiszfeld iterations."""
    smoothing: PositiveFloat = 1e-5
    """Nu, the least distance that counts."""

    def judge(self, round: Round) -> list[Verdict]:
        claims = weights = torch.tensor([float(update.examples) for update in round.updates])
        for _ in range(self.steps):
            centre = (weights / weights.sum()) @ round.changes
            weights = claims / (round.changes - centre).norm(dim=1).clamp_min(self.smoothing)
        return [Verdict(weight=weight) for weight in (weights / weights.sum()).tolist()]
