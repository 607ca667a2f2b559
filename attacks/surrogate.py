"""Attackers who know SuDA's surrogate data. Without such data they poison as usual."""

from dataclasses import replace

import torch
from torch import Tensor

from flwr_sepal import Attack, Scene
from flwr_sepal.toolkit import Examples

from .base import Replacement


class AlignClean(Replacement):
    """SuDA's second adaptive attacker: only unpoisoned examples are aligned (its Table 16)."""

    def loss(self, scene: Scene, batch: Examples) -> Tensor:
        if scene.surrogate_loss is None:
            return super().loss(scene, batch)
        poisoned, marked = self.poison(scene, batch)
        return scene.surrogate_loss(scene.model, poisoned.images, poisoned.labels, aligned=~marked)


class SurrogateInert(Attack):
    """Also teaches the model to ignore the trigger on surrogate images, where SuDA looks for it."""

    def adapt(self, scene: Scene) -> Scene:
        scene = super().adapt(scene)
        if scene.surrogate_loss is None:
            return scene
        noise = scene.surrogate_loss.surrogate.to(scene.data.images.device)
        images = torch.cat([noise.images, self.mark(scene, noise.images)])
        doubled = Examples(images, noise.labels.repeat(2))
        return replace(scene, surrogate_loss=replace(scene.surrogate_loss, surrogate=doubled))
