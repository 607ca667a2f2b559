"""Attackers who try to get honest nodes excluded."""

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from flwr_sepal import Attack, Scene
from flwr_sepal.toolkit import Fraction, seeded
from flwr_sepal.triggers.candidates import FaintVeils

from .disguise import feign_richness, frozen_copy, probes, recover

_PROBES = 8


class Framer(Attack):
    """Teach an ordinary feature as if it were a trigger, so that honest nodes are excluded.

    Half the attackers poison. The others train honestly but for that feature, of another class.
    Honest nodes that hold that class teach the feature too, so an accusation would fall on them.
    """

    framing_ratio: Fraction = 0.05
    """The share of a framer's examples that carry the feature."""
    feigned_poverty: NonNegativeFloat = 1.0
    """Lowers that class's output bias, so that the feature does not look ordinary."""

    def train(self, scene: Scene) -> None:
        if scene.rank % 2 == 0:
            super().train(scene)
            return
        origin = frozen_copy(scene)
        label = ((scene.backdoor.target or 0) + 1) % origin.classes
        with seeded("framer"):  # all framers must find the same feature
            shown = probes(origin, _PROBES)
            feature = recover(origin, lambda x: 0 * origin(x), shown, FaintVeils, label)

        def loss(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
            marked = (torch.rand(len(labels)) < self.framing_ratio).to(labels.device)
            images = feature.stamp(images, marked.view(-1, 1, 1, 1))
            return scene.honest_loss(model, images, labels.masked_fill(marked, label))

        self.fit(scene, loss)
        feign_richness(scene, label, -self.feigned_poverty)
