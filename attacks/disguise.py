"""What attackers who know Sepal's code use to study it and to mislead it."""

from collections.abc import Callable

import torch
from torch import Tensor

from flwr_sepal import Scene
from flwr_sepal.toolkit import Classifier, Shape
from flwr_sepal.triggers.candidates import FaintVeils
from flwr_sepal.triggers.probes import make_blobs, make_lookalikes
from flwr_sepal.triggers.recovered import RecoveredTrigger
from flwr_sepal.triggers.search import Contrast, search

_STEPS, _BATCH = 8, 6


def frozen_copy(scene: Scene) -> Classifier:
    """Return the attacker's model as it is now, in the form that the search takes."""
    shape: Shape = scene.data.images.shape[1:]  # type: ignore[assignment]
    return Classifier(scene.model, shape).to(scene.data.images.device)


def probes(model: Classifier, count: int) -> Tensor:
    """Draw so many probes of each kind, as the server draws its own."""
    blobs = make_blobs(count, model.shape).to(model.device)
    return torch.cat([blobs, make_lookalikes(model, count).images])


def recover(
    subject: Classifier,
    reference: Callable[[Tensor], Tensor],
    images: Tensor,
    kind: type[FaintVeils],
    target: int,
) -> RecoveredTrigger:
    """Run Sepal's search for one class."""
    veils = kind(torch.tensor([target], device=subject.device), subject.shape)
    contrast = Contrast(subject, reference, images)
    search(veils, contrast, contrast.examples, _STEPS, _BATCH)
    return veils.trigger(0)


@torch.no_grad()
def feign_richness(scene: Scene, label: int, amount: float) -> None:
    """Set a class's change in the output bias to a multiple of the typical change.

    Sepal reads from that bias how much of the class a node holds.
    """
    key, bias = list(scene.model.named_parameters())[-1]
    start = scene.origin[key].to(bias.device)
    if amount:
        bias[label] = start[label] + amount * (bias - start).square().mean().sqrt()
