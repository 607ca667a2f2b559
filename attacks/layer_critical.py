"""The layer-critical attack (Zhuang et al., 2024)."""

import torch

from flwr_sepal import Attack, Scene
from flwr_sepal.toolkit import Fraction, Weights, snapshot


class LayerCritical(Attack):
    """Send an honest model with only the layers that carry the backdoor swapped in.

    A layer is as critical as the fall in attack success when it alone is made honest again.
    """

    retained: Fraction = 0.95
    """Add layers until this share of the poisoned model's attack success is back."""

    def train(self, scene: Scene) -> None:
        honest = scene.honest_weights
        scene.model.load_state_dict(honest)
        super().train(scene)
        poisoned = snapshot(scene.model)
        sample = scene.data.sample(128)
        images, wanted = self.mark(scene, sample.images), scene.backdoor.wanted(sample.labels)

        @torch.no_grad()
        def success(weights: Weights) -> float:
            scene.model.eval().load_state_dict(weights)
            return float((scene.model(images).argmax(1) == wanted).float().mean())

        def layer(weights: Weights, name: str) -> Weights:
            return {key: value for key, value in weights.items() if key.rpartition(".")[0] == name}

        goal = self.retained * success(poisoned)
        names = dict.fromkeys(key.rpartition(".")[0] for key in honest)
        crafted = honest
        for name in sorted(names, key=lambda name: success(poisoned | layer(honest, name))):
            crafted = crafted | layer(poisoned, name)
            if success(crafted) >= goal:
                break
