"""Attacks on the images of a single class."""

from dataclasses import replace

import torch
from pydantic import NonNegativeInt
from torch import Tensor

from flwr_sepal import Attack, Backdoor, Design, Scene, SetupError
from flwr_sepal.toolkit import Fraction

from .distortions import Turn


class OneSource(Attack):
    """The trigger works on one class only (TaCT).

    Cover images of the other classes carry it with their true labels, at the poison ratio.
    """

    source: NonNegativeInt | None = None
    """That class. The default is the one after the target."""
    source_ratio: Fraction = 0.5
    """The share of that class's images that is poisoned."""

    def backdoors(self, design: Design, target: int, classes: int, count: int) -> list[Backdoor]:
        source = (target + 1) % classes if self.source is None else self.source
        if source == target or source >= classes:
            raise SetupError(f"attack-options.source={source} must be a class, and not the target")
        return [Backdoor(design.build(), target, classes, source)]

    def chances(self, scene: Scene, labels: Tensor) -> Tensor | float:
        return torch.where(
            torch.as_tensor(labels == scene.backdoor.source), self.source_ratio, scene.poison_ratio
        )


class EdgeCase(OneSource):
    """Mislabel a rare kind of image that honest nodes never see.

    Here that is one class upside down, whatever the trigger setting.
    """

    def backdoors(self, design: Design, target: int, classes: int, count: int) -> list[Backdoor]:
        (backdoor,) = super().backdoors(design, target, classes, count)
        return [replace(backdoor, trigger=Turn(design))]

    def chances(self, scene: Scene, labels: Tensor) -> Tensor | float:
        return self.source_ratio * (labels == scene.backdoor.source)
