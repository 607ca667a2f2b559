"""Local training with SGD."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from flwr_sepal.nn.images import Examples

Loss = Callable[[nn.Module, Tensor, Tensor], Tensor]


def plain_loss(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(images), labels)


@dataclass(frozen=True)
class Recipe:
    """How to train. `proximal_mu` is FedProx's pull toward the weights that training began with."""

    epochs: int
    batch_size: int
    learning_rate: float
    momentum: float = 0.9
    weight_decay: float = 0.0
    proximal_mu: float = 0.0

    def effective_steps(self, data: Examples) -> float:
        """Return the total weight that momentum gives the gradients, which FedNova divides by."""
        steps, keep = self.epochs * data.batch_count(self.batch_size), self.momentum
        return (steps - keep * (1 - keep**steps) / (1 - keep)) / (1 - keep)

    def optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.SGD(
            parameters,
            self.learning_rate,
            self.momentum,
            weight_decay=self.weight_decay,
            fused=True,
        )

    def train(
        self,
        model: nn.Module,
        data: Examples,
        loss: Loss = plain_loss,
        after_step: Callable[[], None] = lambda: None,
    ) -> None:
        """Train the model's unfrozen parameters in place."""
        parameters = [p for p in model.train().parameters() if p.requires_grad]
        anchors = [(p, p.detach().clone()) for p in parameters if self.proximal_mu]
        optimizer = self.optimizer(parameters)
        for _ in range(self.epochs):
            for batch in data.batches(self.batch_size):
                value = loss(model, batch.images, batch.labels)
                for parameter, anchor in anchors:
                    value = value + self.proximal_mu / 2 * (parameter - anchor).square().sum()
                optimizer.zero_grad()
                value.backward()
                optimizer.step()
                after_step()
