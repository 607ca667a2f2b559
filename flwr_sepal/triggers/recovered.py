"""Triggers as a search recovers them."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from flwr_sepal.nn.images import on_grey, stamp


@dataclass(frozen=True, eq=False)
class RecoveredTrigger:
    """A pattern that replaces the pixels under `mask`, or without a mask is added to all.

    A `target` of None stands for any class but the image's own.
    """

    target: int | None
    pattern: Tensor
    mask: Tensor | None = None

    def stamp(self, images: Tensor, strength: Tensor | float = 1.0) -> Tensor:
        """Put it on images. With leading axes on the pattern, the result has them too."""
        pattern = self.pattern.to(images.device)
        if self.mask is None:
            return torch.clamp(images + strength * pattern, 0, 1)
        return stamp(images, (strength * self.mask.to(images.device)).clamp_max(1), pattern)

    def picture(self) -> Tensor:
        """Draw it on grey."""
        channels, height, width = self.pattern.shape
        return on_grey(self.stamp, (channels, height, width), "cpu")


class RecoveredWarp(RecoveredTrigger):
    """The pattern's two channels move each pixel across and down, by shares of the image's side."""

    def stamp(self, images: Tensor, strength: Tensor | float = 1.0) -> Tensor:
        flow = (2 * strength * self.pattern.to(images.device)).movedim(-3, -1)
        across, down = (torch.linspace(-1, 1, n, device=images.device) for n in images.shape[:1:-1])
        grid = flow + torch.stack(torch.meshgrid(across, down, indexing="xy"), 2)
        lead = torch.broadcast_shapes(images.shape[:1], grid.shape[:-3])
        shown, grid = (each.expand(*lead, -1, -1, -1).flatten(0, -4) for each in (images, grid))
        moved = functional.grid_sample(shown, grid, padding_mode="border", align_corners=True)
        return moved.view(*lead, *images.shape[1:])

    def picture(self) -> Tensor:
        """Draw what it does to a chessboard."""
        rows, columns = (torch.arange(n) * 8 // n for n in self.pattern.shape[1:])
        return self.stamp(((rows[:, None] + columns) % 2).float()[None, None])[0]
