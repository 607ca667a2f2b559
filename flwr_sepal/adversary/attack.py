"""What every attack has to work with, and the plain attack that the others vary."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from flwr_sepal.adversary.trigger import Design, Trigger
from flwr_sepal.methods.suda.objective import SurrogateLoss
from flwr_sepal.nn.images import Examples
from flwr_sepal.nn.training import Loss, Recipe, plain_loss
from flwr_sepal.nn.weights import Weights, flatten, parameter_keys, rescale, snapshot
from flwr_sepal.options import Options


@dataclass(frozen=True)
class Backdoor:
    """A trigger and the class it should lead to. Without a target, each class leads to the next."""

    trigger: Trigger
    target: int | None
    classes: int
    source: int | None = None
    """The only class that it is to work on, if there is one."""

    def wanted(self, labels: Tensor) -> Tensor:
        """Return the label that the attacker wants for each true label."""
        if self.target is None:
            return (labels + 1) % self.classes
        if self.source is not None:
            return labels.masked_fill(labels == self.source, self.target)
        return torch.full_like(labels, self.target)

    def loss(self, model: nn.Module, batch: Examples) -> Tensor:
        """Return how far a model is from obeying the trigger."""
        return plain_loss(model, self.trigger(batch.images), self.wanted(batch.labels))


@dataclass(frozen=True)
class Scene:
    """One attacker's view of one round.

    `rank` numbers the attackers from 0. `share` is the attackers in this round over its clients.
    """

    model: nn.Module
    origin: Weights
    data: Examples
    recipe: Recipe
    surrogate_loss: SurrogateLoss | None
    backdoor: Backdoor
    poison_ratio: float
    rank: int = 0
    share: float = 1.0

    @property
    def honest_loss(self) -> Loss:
        return self.surrogate_loss or plain_loss

    @cached_property
    def honest_weights(self) -> Weights:
        """What this node would send if it were honest. The model is left as it arrived."""
        self.reset()
        self.recipe.train(self.model, self.data, self.honest_loss)
        weights = snapshot(self.model)
        self.reset()
        return weights

    def reset(self) -> None:
        self.model.load_state_dict(self.origin)


class Attack(Options):
    """Data poisoning: some training images get the trigger and the attacker's label.

    A subclass overrides only the step that it changes. The options here work with all of them.
    """

    boost: bool = False
    """Model replacement: multiply the update by the round's clients over its attackers."""
    match_norm: bool = False
    """Keep the update no longer than this node's honest update would be."""
    epochs_factor: PositiveInt = 1
    """Train this many times as long as honest clients."""
    learning_rate_factor: PositiveFloat = 1.0
    """Multiplies the honest learning rate."""
    align_weight: NonNegativeFloat | None = None
    """Replaces lambda in SuDA's client objective."""

    def backdoors(self, design: Design, target: int, classes: int, count: int) -> list[Backdoor]:
        """Return the goals of `count` attackers. Each pursues the one at its rank, cyclically."""
        return [Backdoor(design.build(), target, classes)]

    def tunes(self, trigger: Trigger) -> bool:
        """Tell whether the attackers change this trigger as the run goes on."""
        return trigger.learned

    def sleeps(self, updates_sent: int) -> bool:
        """Tell whether an attacker that has sent so many updates still trains honestly."""
        return False

    def run(self, scene: Scene) -> Weights:
        """Return the weights to send."""
        scene = self.adapt(scene)
        if self.tunes(scene.backdoor.trigger):
            scene.model.eval().requires_grad_(False)
            self.tune(scene)
            scene.model.requires_grad_(True)
        self.train(scene)
        weights = snapshot(scene.model)
        if self.boost:
            return rescale(weights, scene.origin, 1 / scene.share, parameter_keys(scene.model))
        return weights

    def adapt(self, scene: Scene) -> Scene:
        """Change the recipe or the objective before anything else happens."""
        loss = scene.surrogate_loss
        if loss is not None and self.align_weight is not None:
            loss = replace(loss, weight=self.align_weight)
        return replace(scene, surrogate_loss=loss)

    def tune(self, scene: Scene) -> None:
        """Fit a learned trigger to the frozen global model."""
        tune_trigger(scene, lambda batch: scene.backdoor.loss(scene.model, batch), 4, 0.002)

    def train(self, scene: Scene) -> None:
        self.fit(scene, lambda _, images, labels: self.loss(scene, Examples(images, labels)))

    def fit(self, scene: Scene, loss: Loss, after_step: Callable[[], None] = lambda: None) -> None:
        """Train the scene's model with this attack's recipe and within its norm."""
        project = _projection(scene) if self.match_norm else lambda: None
        recipe = replace(
            scene.recipe,
            epochs=scene.recipe.epochs * self.epochs_factor,
            learning_rate=scene.recipe.learning_rate * self.learning_rate_factor,
        )

        def constrain() -> None:
            after_step()
            project()

        recipe.train(scene.model, scene.data, loss, constrain)

    def loss(self, scene: Scene, batch: Examples) -> Tensor:
        poisoned, _ = self.poison(scene, batch)
        return scene.honest_loss(scene.model, poisoned.images, poisoned.labels)

    def poison(self, scene: Scene, batch: Examples) -> tuple[Examples, Tensor]:
        """Poison a random part of a batch. Also returns which examples those are."""
        marked = torch.rand(len(batch)).to(batch.labels.device) < self.chances(scene, batch.labels)
        images = batch.images.clone()
        images[marked] = self.mark(scene, batch.images[marked])
        labels = torch.where(marked, scene.backdoor.wanted(batch.labels), batch.labels)
        return Examples(images, labels), marked

    def chances(self, scene: Scene, labels: Tensor) -> Tensor | float:
        """Return each example's chance of getting the trigger."""
        return scene.poison_ratio

    def mark(self, scene: Scene, images: Tensor) -> Tensor:
        """Apply the trigger that this attacker trains with."""
        marked: Tensor = scene.backdoor.trigger(images)
        return marked


def tune_trigger(
    scene: Scene, loss: Callable[[Examples], Tensor], steps: int, learning_rate: float
) -> None:
    """Lower a loss by changing the trigger's parameters."""
    trigger = scene.backdoor.trigger.requires_grad_(True)
    optimizer = torch.optim.Adam(trigger.parameters(), learning_rate)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(scene.data.sample(scene.recipe.batch_size)).backward()
        optimizer.step()
        trigger.project()
    trigger.requires_grad_(False)


def _projection(scene: Scene) -> Callable[[], None]:
    """Return a step that pulls the model back into the ball that an honest update spans."""
    named = dict(scene.model.named_parameters())
    radius = float((flatten(scene.honest_weights, named) - flatten(scene.origin, named)).norm())
    anchors = [(p.data, p.data.clone().copy_(scene.origin[key])) for key, p in named.items()]

    def project() -> None:
        length = float(torch.stack([(p - anchor).norm() for p, anchor in anchors]).norm())
        for parameter, anchor in anchors if length > radius else ():
            parameter.lerp_(anchor, 1 - radius / length)

    return project
