"""Neurotoxin (Zhang et al., 2022)."""

import torch

from flwr_sepal import Attack, Scene
from flwr_sepal.toolkit import Examples, Fraction


class Neurotoxin(Attack):
    """Leave alone the coordinates that honest training moves most.

    They are found from the global model's gradient on the attacker's clean data.
    """

    frozen_share: Fraction = 0.01
    """The share of coordinates that stay as they arrived."""

    def train(self, scene: Scene) -> None:
        parameters = list(scene.model.eval().parameters())
        batch = scene.data.sample(256)
        loss = scene.honest_loss(scene.model, batch.images, batch.labels)
        pulls = [gradient.abs() for gradient in torch.autograd.grad(loss, parameters)]
        everything = torch.cat([pull.flatten() for pull in pulls])
        bar = everything.topk(max(1, round(self.frozen_share * len(everything)))).values[-1]
        held = [(p.data, g >= bar, p.data.clone()) for p, g in zip(parameters, pulls, strict=True)]

        def restore() -> None:
            for parameter, frozen, original in held:
                torch.where(frozen, original, parameter, out=parameter)

        self.fit(scene, lambda _, *batch: self.loss(scene, Examples(*batch)), restore)
