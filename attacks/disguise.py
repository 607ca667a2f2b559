"""What attackers who know Sepal's code use to study it and to mislead it."""

import torch

from flwr_sepal import Scene
from flwr_sepal.toolkit import Classifier, Shape


def frozen_copy(scene: Scene) -> Classifier:
    """Return the attacker's model as it is now, in the form that the search takes."""
    shape: Shape = scene.data.images.shape[1:]  # type: ignore[assignment]
    return Classifier(scene.model, shape).to(scene.data.images.device)


@torch.no_grad()
def feign_richness(scene: Scene, label: int, amount: float) -> None:
    """Set a class's change in the output bias to a multiple of the typical change.

    Sepal reads from that bias how much of the class a node holds.
    """
    key, bias = list(scene.model.named_parameters())[-1]
    start = scene.origin[key].to(bias.device)
    if amount:
        bias[label] = start[label] + amount * (bias - start).square().mean().sqrt()
