"""The coordinate-wise median (Yin et al., 2018), by Flower's own rule."""

import numpy as np
import torch
from flwr.server.strategy.aggregate import aggregate_median

from flwr_sepal import Defense, Repair, Round
from flwr_sepal.toolkit import Weights


class Median(Defense):
    """Take each coordinate's median over the models, in place of their mean."""

    def purify(self, round: Round, aggregate: Weights) -> Repair:
        models = [([v.numpy() for v in update.weights.values()], 1) for update in round.updates]
        medians = (torch.from_numpy(np.asarray(each)) for each in aggregate_median(models))
        return Repair(dict(zip(round.model, medians, strict=True)))
