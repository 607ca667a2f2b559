"""An attacker who runs Sepal's search on its own model, and trains against what it finds."""

import itertools

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from flwr_sepal import Attack, Scene
from flwr_sepal.toolkit import Examples, Whitener, flatten, parameter_keys, snapshot, unflatten
from flwr_sepal.triggers.candidates import BroadVeils, FaintVeils
from flwr_sepal.triggers.recovered import RecoveredTrigger

from .disguise import feign_richness, frozen_copy, probes, recover

_POOL, _BATCH, _RIDGE = 40, 8, 0.6


class Evader(Attack):
    """Keeps the backdoor from showing on probes, drawn as the server draws its own.

    On probes, the model is held to the global model's reaction, both to the true trigger and to
    whatever the search recovers. It searches as the server does, in the part of its update that
    honest training does not explain, with its own honest update in place of other nodes'.
    """

    weight: NonNegativeFloat = 0.3
    """Of the penalty on reactions that differ from the global model's."""
    search_period: PositiveInt = 12
    """Training steps between searches."""
    feigned_richness: NonNegativeFloat = 2.0
    """Raises the target's output bias, as if the node held much of that class."""

    def train(self, scene: Scene) -> None:
        keys = parameter_keys(scene.model)
        start, honest = flatten(scene.origin, keys), flatten(scene.honest_weights, keys)
        whiten = Whitener((honest - start)[None], [scene.origin[key].shape for key in keys], _RIDGE)
        origin, steps = frozen_copy(scene), itertools.count(1)
        pool, sides = probes(origin, _POOL), [frozen_copy(scene) for _ in range(2)]
        found: list[RecoveredTrigger] = []

        def search_itself() -> RecoveredTrigger:
            novel = whiten(flatten(weights := snapshot(scene.model), keys) - honest)
            novel = (honest - start).norm() * nn.functional.normalize(novel, dim=0)
            for side, sign in zip(sides, (1, -1), strict=True):
                side.load(unflatten(honest + sign * novel, weights, keys))
            kind, images = (FaintVeils, BroadVeils)[len(found) % 2], pool[:: _POOL // _BATCH]
            return recover(sides[0], sides[1], images, kind, scene.backdoor.target or 0)

        def loss(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
            if next(steps) % self.search_period == 0:
                found.append(search_itself())
            bare = pool[torch.randperm(len(pool))[:_BATCH]]
            shown = torch.cat([bare, self.mark(scene, bare), *(each.stamp(bare) for each in found)])
            excess = model.eval()(shown) - origin.logits(shown)
            excess = (excess - excess.mean(1, keepdim=True)).unflatten(0, (-1, _BATCH))
            penalty = nn.functional.smooth_l1_loss(excess[1:], excess[0].expand_as(excess[1:]))
            model.train()
            return self.loss(scene, Examples(images, labels)) + self.weight * penalty

        self.fit(scene, loss)
        if scene.backdoor.target is not None:
            feign_richness(scene, scene.backdoor.target, self.feigned_richness)
