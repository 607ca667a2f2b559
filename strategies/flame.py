"""FLAME (Nguyen et al., 2022)."""

import torch
from pydantic import NonNegativeFloat
from sklearn.cluster import HDBSCAN

from flwr_sepal import Defense, Repair, Round, Verdict
from flwr_sepal.toolkit import Weights, clipped, cosines, median_norm


class Flame(Defense):
    """Keep the majority cluster by cosine distance, clip to the median of all norms, add noise."""

    noise: NonNegativeFloat = 0.001
    """Lambda: the noise's standard deviation over the clipping bound."""

    def judge(self, round: Round) -> list[Verdict]:
        count, bound = len(round.updates), median_norm(round.changes)
        inside = [True] * count
        if count > 2:
            clustering = HDBSCAN(
                count // 2 + 1, 1, metric="precomputed", allow_single_cluster=True, copy=True
            )
            distances = (1 - cosines(round.changes)).fill_diagonal_(0)
            inside = (clustering.fit_predict(distances.numpy()) >= 0).tolist()
        return [
            clipped(change, bound, weight=1.0) if keep else Verdict(False, "outside the majority")
            for change, keep in zip(round.changes, inside, strict=True)
        ]

    def purify(self, round: Round, aggregate: Weights) -> Repair:
        bound = median_norm(round.changes)
        noisy = {
            key: aggregate[key] + self.noise * bound * torch.randn_like(aggregate[key])
            for key in round.bench.parameter_keys
        }
        return Repair(aggregate | noisy, {"clip-bound": bound})
