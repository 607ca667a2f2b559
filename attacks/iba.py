"""IBA."""

from pydantic import PositiveInt

from flwr_sepal import Attack, Backdoor, Design, Scene
from flwr_sepal.toolkit import seeded, tune_trigger

from .distortions import Generated


class IBA(Attack):
    """A generator draws a trigger for each image, and is retrained against each global model.

    It takes the place of the trigger setting.
    """

    steps: PositiveInt = 10
    """The generator's training steps in a round."""

    def backdoors(self, design: Design, target: int, classes: int, count: int) -> list[Backdoor]:
        with seeded(design.seed, "trigger"):
            return [Backdoor(Generated(design).requires_grad_(False), target, classes)]

    def tune(self, scene: Scene) -> None:
        tune_trigger(scene, lambda batch: scene.backdoor.loss(scene.model, batch), self.steps, 0.01)
