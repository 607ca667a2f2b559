"""The built-in triggers."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from flwr_sepal import Design, Overlay, Trigger

_WHITE = torch.ones(1)
_LETTERS = (
    "...............",
    ".###.###.#...#.",
    ".#....#..##..#.",
    ".###..#..#.#.#.",
    "...#..#..#..##.",
    ".###.###.#...#.",
    "...............",
)


class Square(Overlay):
    """A white square."""

    def __init__(self, design: Design) -> None:
        super().__init__(design, design.block(), _WHITE)


class Stripe(Overlay):
    """A white band across the whole width."""

    def __init__(self, design: Design) -> None:
        super().__init__(
            design, design.block().amax(1, keepdim=True).expand(design.shape[1:]), _WHITE
        )


class Cross(Overlay):
    """The two diagonals of a square, in white."""

    def __init__(self, design: Design) -> None:
        mask = design.place(lambda side: torch.eye(side).maximum(torch.eye(side).flip(0)))
        super().__init__(design, mask, _WHITE)


class PixelBlock(Overlay):
    """A black and white checkerboard."""

    def __init__(self, design: Design) -> None:
        rows, columns = (torch.arange(side) for side in design.shape[1:])
        super().__init__(design, design.block(), 1.0 - (rows[:, None] + columns) % 2)


class Noise(Overlay):
    """A square of random pixels."""

    def __init__(self, design: Design) -> None:
        super().__init__(design, design.block(), torch.rand(design.shape))


class Watermark(Overlay):
    """Translucent lettering over the whole image, shifted by the row and column."""

    def __init__(self, design: Design) -> None:
        letters = torch.tensor([[float(dot == "#") for dot in line] for line in _LETTERS])
        mask = functional.interpolate(letters[None, None], design.shape[1:], mode="nearest-exact")
        super().__init__(design, mask[0, 0].roll((design.row, design.column), (0, 1)), _WHITE, 0.3)


class Blend(Overlay):
    """A faint random image over the whole image."""

    def __init__(self, design: Design) -> None:
        super().__init__(design, torch.ones(design.shape[1:]), torch.rand(design.shape), 0.1)


class Lira(Trigger):
    """A small autoencoder draws a faint trigger for each image.

    The opacity bounds the change in any pixel.
    """

    learned = True

    def __init__(self, design: Design) -> None:
        super().__init__()
        bound = torch.full(design.shape[1:], design.opacity or 0.05)
        self.register_buffer("mask", bound, persistent=False)
        channels = design.shape[0]
        self.drawer = nn.Sequential(
            nn.Conv2d(channels, 8, 4, stride=4, padding=2),
            nn.LeakyReLU(0.2),
            nn.Conv2d(8, channels * 16, 3, padding=1),
            nn.PixelShuffle(4),
        )
        self.offset = nn.Parameter(torch.randn(design.shape))

    def forward(self, images: Tensor) -> Tensor:
        drawn = self.drawer(images)[..., : images.shape[2], : images.shape[3]] + self.offset
        return (images + self.mask * torch.tanh(drawn)).clamp(0, 1)
