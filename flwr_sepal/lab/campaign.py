"""The attack that settings describe, built the same way on the server and on each attacker."""

from dataclasses import dataclass
from typing import Self

from flwr_sepal.adversary.attack import Attack, Backdoor
from flwr_sepal.adversary.trigger import Design
from flwr_sepal.lab.registry import Catalog
from flwr_sepal.lab.settings import Settings
from flwr_sepal.lab.task import Task
from flwr_sepal.nn.images import Shape
from flwr_sepal.options import Options

SHOT_LEAD = 6
"""A single shot fires this many rounds before the end."""


def trigger_options(settings: Settings, catalog: Catalog) -> Options:
    schema = catalog.triggers.lookup(settings.trigger).schema()
    return schema.parse(settings.trigger_options, prefix="trigger-options.")


def trigger_design(settings: Settings, shape: Shape, catalog: Catalog) -> Design:
    return Design(
        catalog.triggers.lookup(settings.trigger),
        shape,
        settings.trigger_size,
        settings.trigger_row,
        settings.trigger_column,
        None if settings.trigger_opacity == "auto" else settings.trigger_opacity,
        settings.seed,
        dict(trigger_options(settings, catalog)),
    )


@dataclass(frozen=True)
class Campaign:
    attack: Attack
    backdoors: list[Backdoor]

    @classmethod
    def of(cls, task: Task, catalog: Catalog | None = None) -> Self:
        settings, dataset, catalog = task.settings, task.dataset, catalog or Catalog.installed()
        attack = catalog.attacks.build(settings.attack, settings.attack_options)
        design = trigger_design(settings, dataset.shape, catalog)
        goals = attack.backdoors(design, settings.target, dataset.classes, settings.malicious)
        return cls(attack, goals)

    def backdoor(self, rank: int) -> Backdoor:
        return self.backdoors[rank % len(self.backdoors)]

    @property
    def learns_triggers(self) -> bool:
        return self.attack.tunes(self.backdoors[0].trigger)
