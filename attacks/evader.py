"""An attacker who runs Sepal's search on its own model, and trains against what it finds."""

import itertools

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from flwr_sepal import Attack, Scene
from flwr_sepal.toolkit import Examples
from flwr_sepal.triggers.probes import Probes, make_blobs, make_lookalikes
from flwr_sepal.triggers.shifts import BROAD, FINE, search

from .disguise import feign_richness, frozen_copy

_POOL, _BATCH = 40, 8


class Evader(Attack):
    """Keeps the backdoor from showing on probes, drawn as the server draws its own.

    On probes, the model is held to the global model's reaction, both to the true trigger and to
    whatever the search recovers.
    """

    weight: NonNegativeFloat = 0.3
    """Of the penalty on reactions that differ from the global model's."""
    search_period: PositiveInt = 12
    """Training steps between searches."""
    feigned_richness: NonNegativeFloat = 2.0
    """Raises the target's output bias, as if the node held much of that class."""

    def train(self, scene: Scene) -> None:
        origin, steps = frozen_copy(scene), itertools.count(1)
        blobs = make_blobs(_POOL, origin.shape).to(origin.device)
        pool = torch.cat([blobs, make_lookalikes(origin, _POOL).images])
        found: list[Tensor] = []

        def loss(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
            if next(steps) % self.search_period == 0:
                family = (FINE, BROAD)[len(found) % 2]
                probes, target = Probes.make(origin), scene.backdoor.target
                shifts = search(frozen_copy(scene), origin, probes, family, None, target)
                found.append(shifts[0].pattern)
            bare = pool[torch.randperm(len(pool))[:_BATCH]]
            shown = torch.cat([bare, self.mark(scene, bare), *(bare + each for each in found)])
            shown = shown.clamp(0, 1)
            excess = model.eval()(shown) - origin.logits(shown)
            excess = (excess - excess.mean(1, keepdim=True)).unflatten(0, (-1, _BATCH))
            penalty = nn.functional.smooth_l1_loss(excess[1:], excess[0].expand_as(excess[1:]))
            model.train()
            return self.loss(scene, Examples(images, labels)) + self.weight * penalty

        self.fit(scene, loss)
        if scene.backdoor.target is not None:
            feign_richness(scene, scene.backdoor.target, self.feigned_richness)
