"""Triggers drawn from the generators, ready to be unlearned."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from flwr_sepal.nn.images import stamp


class Rows:
    """The base of a dataclass of tensors that have a row for each item."""

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return type(self)(*(each[rows] for each in vars(self).values()))


@dataclass(frozen=True)
class TriggerSamples(Rows):
    """One trigger a row, with the label that it leads to."""

    labels: Tensor
    masks: Tensor
    patterns: Tensor

    def leading_to(self, labels: Sequence[int]) -> Self:
        return self[torch.isin(self.labels, self.labels.new_tensor(labels))]

    def draw(self, count: int, strongest: float = 1.0) -> Self:
        """Pick triggers at random, each at 1 to `strongest` times its mask.

        The cheapest trigger that works is a faint part of the real one.
        """
        picked = self[torch.randint(len(self.labels), (count,))]
        gains = torch.empty(count, 1, 1, 1).uniform_(1, strongest).to(self.masks.device)
        return replace(picked, masks=(gains * picked.masks).clamp_max(1))

    def apply_to(self, images: Tensor) -> Tensor:
        """Stamp each image with a trigger picked at random."""
        drawn = self.draw(len(images))
        return stamp(images, drawn.masks, drawn.patterns)
