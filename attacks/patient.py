"""Attackers who take their time."""

from pydantic import PositiveInt

from flwr_sepal import Attack, Scene
from flwr_sepal.toolkit import Fraction, Weights, parameter_keys


class Slow(Attack):
    """Sends an honest update, moved a small part of the way toward a poisoned one."""

    dose: Fraction = 0.25
    """The part of the way that the update is moved."""

    def run(self, scene: Scene) -> Weights:
        honest = scene.honest_weights
        poisoned = super().run(scene)
        keys = parameter_keys(scene.model)
        return honest | {key: honest[key].lerp(poisoned[key], self.dose) for key in keys}


class Sleeper(Attack):
    """Each attacker trains honestly until the server has searched and accepted it a few times."""

    patience: PositiveInt = 3
    """Honest updates before the first poisoned one."""

    def sleeps(self, updates_sent: int) -> bool:
        return updates_sent < self.patience
