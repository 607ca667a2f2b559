"""Replies that aim at the model's accuracy, and teach it no trigger."""

from typing import Literal

import torch
from pydantic import PositiveFloat

from flwr_sepal import Attack, Scene
from flwr_sepal.toolkit import Weights, flatten, parameter_keys, unflatten


class Sabotage(Attack):
    """Spoil an honest update instead of planting a backdoor. Judge it by the main accuracy."""

    kind: Literal["reverse", "noise", "idle", "zero-layer", "buffers"] = "reverse"
    """Reverse the update, replace it with Gaussian noise, return the model unchanged, zero the
    first weight tensor, or set every floating-point buffer to `strength`."""
    strength: PositiveFloat = 3.0
    """The length of a reversed update or of the noise, in lengths of the honest update."""

    def run(self, scene: Scene) -> Weights:
        if self.kind == "idle":
            return scene.origin
        honest, keys = scene.honest_weights, parameter_keys(scene.model)
        if self.kind == "zero-layer":
            return honest | {keys[0]: torch.zeros_like(honest[keys[0]])}
        if self.kind == "buffers":
            buffers = [key for key in honest.keys() - keys if honest[key].is_floating_point()]
            return honest | {key: torch.full_like(honest[key], self.strength) for key in buffers}
        origin = flatten(scene.origin, keys)
        change = origin - flatten(honest, keys)
        if self.kind == "noise":
            change = torch.randn_like(change) * change.square().mean().sqrt()
        return unflatten(origin + self.strength * change, honest, keys)
