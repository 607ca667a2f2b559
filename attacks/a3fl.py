"""A3FL (Zhang et al., 2023)."""

import copy

from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

from flwr_sepal import Attack, Scene, Trigger
from flwr_sepal.toolkit import Examples, Recipe, flatten, parameter_keys, tune_trigger


class A3FL(Attack):
    """Tune the trigger to survive a model that was trained to unlearn it."""

    cycles: PositiveInt = 2
    """How often a round alternates between unlearning and tuning."""
    steps: PositiveInt = 5
    """Steps of each in a cycle."""
    adversary_weight: NonNegativeFloat = 1.0
    """The weight of the unlearned copy, before it is multiplied by its likeness to the model."""

    def tunes(self, trigger: Trigger) -> bool:
        return bool(list(trigger.parameters()))

    def tune(self, scene: Scene) -> None:
        adversary = copy.deepcopy(scene.model)
        for _ in range(self.cycles):
            clean = scene.data.sample(self.steps * scene.recipe.batch_size)
            Recipe(1, scene.recipe.batch_size, 0.01).train(
                adversary.requires_grad_(True),
                Examples(scene.backdoor.trigger(clean.images), clean.labels),
            )
            adversary.eval().requires_grad_(False)
            keys = parameter_keys(adversary)
            unlearned, model = (flatten(m.state_dict(), keys) for m in (adversary, scene.model))
            weight = self.adversary_weight * functional.cosine_similarity(unlearned, model, dim=0)

            def loss(batch: Examples, weight: Tensor = weight) -> Tensor:
                survival = scene.backdoor.loss(adversary, batch)
                return scene.backdoor.loss(scene.model, batch) + weight * survival

            rate = 0.002 if scene.backdoor.trigger.learned else 0.03
            tune_trigger(scene, loss, self.steps, rate)
