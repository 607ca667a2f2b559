"""Chameleon (Dai and Li, 2023)."""

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from flwr_sepal import Attack, Scene
from flwr_sepal.toolkit import Examples, alignment, outputs_and_features


class Chameleon(Attack):
    """Move poisoned images' features toward the target class and away from their own.

    The encoder trains contrastively; then it is frozen, and the last layer trains as usual.
    """

    target_weight: PositiveFloat = 2.0
    """Beta, the weight of the target class in the contrastive loss."""

    def train(self, scene: Scene) -> None:
        def contrast(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
            batch, _ = self.poison(scene, Examples(images, labels))
            emphasis = torch.where(
                batch.labels == scene.backdoor.wanted(labels), self.target_weight, 1
            )
            _, features = outputs_and_features(model, batch.images)
            return alignment(features, batch.labels, emphasis=emphasis)

        self.fit(scene, contrast)
        *_, head = (layer for layer in scene.model.modules() if list(layer.parameters(False)))
        scene.model.requires_grad_(False)
        head.requires_grad_(True)
        super().train(scene)
