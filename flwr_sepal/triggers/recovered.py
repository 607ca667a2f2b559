"""The one type of a recovered trigger."""

from dataclasses import dataclass

import torch
from torch import Tensor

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
