"""Labelled images, and the one way that a trigger is laid over them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from io import BytesIO
from typing import Self

import torch
from torch import Tensor

Shape = tuple[int, int, int]
"""Channels, height and width of one image."""

Stamper = Callable[[Tensor], Tensor]
"""Puts a trigger on a batch of images."""


@dataclass(frozen=True)
class Examples:
    """NCHW images with their integer labels. Pixels are floats in 0..1, or bytes at rest."""

    images: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Tensor | slice) -> Self:
        return type(self)(self.images[index], self.labels[index])

    def to(self, device: torch.device | str) -> Self:
        """Return the examples on a device, with float pixels."""
        images = self.images.to(device)
        images = images / 255 if images.dtype == torch.uint8 else images.float()
        return type(self)(images, self.labels.to(device, torch.int64))

    def sample(self, count: int) -> Self:
        """Draw up to `count` examples without replacement."""
        return self[torch.randperm(len(self))[:count]]

    def batch_count(self, size: int) -> int:
        return max(1, min(-(-len(self) // size), len(self) // 2))

    def batches(self, size: int) -> Iterator[Self]:
        """Shuffle, then yield batches of nearly equal size, so that none is a lone image."""
        for index in torch.randperm(len(self)).tensor_split(self.batch_count(size)):
            yield self[index]


def to_png(picture: Tensor) -> bytes:
    """Encode one image in 0..1. Unless it has three channels, their mean is drawn in grey."""
    from PIL import Image  # nodes never need it

    pixels = picture.permute(1, 2, 0) if len(picture) == 3 else picture.mean(0)
    file = BytesIO()
    Image.fromarray((255 * pixels.clamp(0, 1)).round().byte().cpu().numpy()).save(file, "png")
    return file.getvalue()


def on_grey(trigger: Stamper, shape: Shape, device: torch.device | str) -> Tensor:
    """Return a picture of a trigger."""
    with torch.no_grad():
        return trigger(torch.full((1, *shape), 0.5, device=device))[0].cpu()


def stamp(images: Tensor, mask: Tensor, pattern: Tensor) -> Tensor:
    """Return ``mask * pattern + (1 - mask) * images`` (SuDA, equation 3)."""
    return torch.addcmul(mask * pattern, 1 - mask, images)
