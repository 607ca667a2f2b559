"""The robust learning rate (Ozdayi, Kantarcioglu and Gel, 2021)."""

import torch

from flwr_sepal import Defense, Repair, Round
from flwr_sepal.toolkit import Fraction, Weights, flatten, unflatten


class RLR(Defense):
    """Reverse the step in each parameter on whose sign too few updates agree."""

    agreement: Fraction = 0.4
    """Theta over the number of updates. The authors use 4 of 10 on Fashion-MNIST."""

    def purify(self, round: Round, aggregate: Weights) -> Repair:
        keys = round.bench.parameter_keys
        agreed = round.changes.sign().sum(0).abs() >= self.agreement * len(round.updates)
        moved = flatten(round.model, keys) + torch.where(agreed, 1, -1) * round.change(aggregate)
        reversed_share = 1 - float(agreed.float().mean())
        return Repair(unflatten(moved, aggregate, keys), {"reversed-share": reversed_share})
