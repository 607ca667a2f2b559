"""Triggers drawn from the generators, ready to be unlearned."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.images import stamp


@dataclass(frozen=True)
class TriggerSamples:
    """Masks and patterns that lead to one label, one trigger a row."""

    masks: Tensor
    patterns: Tensor

    @classmethod
    def none(cls, classifier: Classifier) -> Self:
        patterns = torch.empty(0, *classifier.shape, device=classifier.device)
        return cls(patterns[:, :1], patterns)

    def __add__(self, other: Self) -> Self:
        return type(self)(
            torch.cat([self.masks, other.masks]), torch.cat([self.patterns, other.patterns])
        )

    def first(self, images: Tensor) -> Tensor:
        return stamp(images, self.masks[0], self.patterns[0])

    def apply_to(self, images: Tensor, strongest: float = 1.0) -> Tensor:
        """Stamp each image with a random trigger, at 1 to `strongest` times its mask.

        The cheapest trigger that works is a faint part of the real one.
        """
        picked = torch.randint(len(self.masks), (len(images),)).to(images.device)
        gains = torch.empty(len(images), 1, 1, 1).uniform_(1, strongest).to(images.device)
        return stamp(images, (gains * self.masks[picked]).clamp_max(1), self.patterns[picked])
