"""The attack that settings describe, built the same way on the server and on each attacker."""

from dataclasses import dataclass
from typing import Self

from attacks import ATTACKS
from attacks.base import Attack, Backdoor
from attacks.triggers import Design
from flwr_sepal.lab.task import Task


@dataclass(frozen=True)
class Campaign:
    attack: Attack
    backdoors: list[Backdoor]

    @classmethod
    def of(cls, task: Task) -> Self:
        settings, dataset = task.settings, task.dataset
        attack = ATTACKS.build(settings.attack, settings.attack_options)
        design = Design.of(settings, dataset.shape)
        goals = attack.backdoors(design, settings.target, dataset.classes, settings.malicious)
        return cls(attack, goals)

    def backdoor(self, rank: int) -> Backdoor:
        return self.backdoors[rank % len(self.backdoors)]

    @property
    def learns_triggers(self) -> bool:
        return self.attack.tunes(self.backdoors[0].trigger)
