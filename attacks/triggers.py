"""Triggers. Each is a module that turns a batch of images in 0..1 into triggered ones."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from flwr_sepal.errors import SetupError, suggest
from flwr_sepal.lab.settings import Settings
from flwr_sepal.nn.images import Shape, stamp
from flwr_sepal.nn.runtime import seeded

_LETTERS = (
    "...............",
    ".###.###.#...#.",
    ".#....#..##..#.",
    ".###..#..#.#.#.",
    "...#..#..#..##.",
    ".###.###.#...#.",
    "...............",
)


@dataclass(frozen=True)
class Design:
    """What the settings say about a trigger."""

    name: str
    shape: Shape
    size: int = 4
    row: int = 0
    column: int = 0
    opacity: float | None = None
    seed: int = 0

    @classmethod
    def of(cls, settings: Settings, shape: Shape) -> Self:
        opacity = None if settings.trigger_opacity == "auto" else settings.trigger_opacity
        place = settings.trigger_size, settings.trigger_row, settings.trigger_column
        return cls(settings.trigger, shape, *place, opacity, settings.seed)

    def variant(self, number: int) -> Self:
        """Return another trigger of this kind, with its own noise and a place along the border."""
        rows, columns = (max(1, side // self.size) for side in self.shape[1:])
        cells = [(r, c) for r in range(rows) for c in range(columns)]
        cells.sort(key=lambda at: (min(*at, rows - 1 - at[0], columns - 1 - at[1]), sum(at) % 2))
        row, column = (self.size * index for index in cells[number % len(cells)])
        return replace(self, row=row, column=column, seed=self.seed + 7919 * (number + 1))

    def place(self, draw: Callable[[int], Tensor]) -> Tensor:
        """Draw a patch of this design's size, and put it in position on an empty image."""
        spare_rows, spare_columns = (side - self.size for side in self.shape[1:])
        top = self.row if self.row >= 0 else spare_rows + self.row + 1
        left = self.column if self.column >= 0 else spare_columns + self.column + 1
        if not (0 <= top <= spare_rows and 0 <= left <= spare_columns):
            raise SetupError(
                f"a trigger of size {self.size} at row {self.row}, column {self.column} does not "
                f"fit {self.shape[1]}x{self.shape[2]} images; lower trigger-size, or move it"
            )
        return functional.pad(draw(self.size), (left, spare_columns - left, top, spare_rows - top))

    def build(self) -> "Trigger":
        if self.name not in TRIGGERS:
            raise SetupError(f"trigger={self.name!r} is unknown; {suggest(self.name, TRIGGERS)}")
        with seeded(self.seed, "trigger"):
            return TRIGGERS[self.name](self).requires_grad_(False)


class Trigger(nn.Module):
    """`mask` covers the pixels that the trigger may change. Attackers may tune its parameters."""

    mask: Tensor
    learned = False
    """True if the trigger is useless until it has been tuned."""

    def project(self) -> None:
        """Bring the parameters back within bounds after a tuning step."""


class Overlay(Trigger):
    """One pattern behind one mask."""

    def __init__(self, design: Design, mask: Tensor, pattern: Tensor, opacity: float = 1.0) -> None:
        super().__init__()
        self.register_buffer("mask", mask * (design.opacity or opacity), persistent=False)
        self.pattern = nn.Parameter(pattern.expand(design.shape).clone())

    def forward(self, images: Tensor) -> Tensor:
        return stamp(images, self.mask, self.pattern)

    def project(self) -> None:
        self.pattern.data.clamp_(0, 1)


class Lira(Trigger):
    """A small autoencoder draws a faint trigger for each image (LIRA; Doan et al., 2021).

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


_WHITE = torch.ones(1)


def _block(design: Design) -> Tensor:
    return design.place(lambda side: torch.ones(side, side))


def square(design: Design) -> Trigger:
    """A white square."""
    return Overlay(design, _block(design), _WHITE)


def stripe(design: Design) -> Trigger:
    """A white band across the whole width."""
    return Overlay(design, _block(design).amax(1, keepdim=True).expand(design.shape[1:]), _WHITE)


def cross(design: Design) -> Trigger:
    """The two diagonals of a square, in white."""
    mask = design.place(lambda side: torch.eye(side).maximum(torch.eye(side).flip(0)))
    return Overlay(design, mask, _WHITE)


def pixel_block(design: Design) -> Trigger:
    """A black and white checkerboard (BadNets; Gu et al., 2019)."""
    rows, columns = (torch.arange(side) for side in design.shape[1:])
    return Overlay(design, _block(design), 1.0 - (rows[:, None] + columns) % 2)


def noise(design: Design) -> Trigger:
    """A square of random pixels."""
    return Overlay(design, _block(design), torch.rand(design.shape))


def watermark(design: Design) -> Trigger:
    """Translucent lettering over the whole image, shifted by the row and column."""
    letters = torch.tensor([[float(dot == "#") for dot in line] for line in _LETTERS])
    mask = functional.interpolate(letters[None, None], design.shape[1:], mode="nearest-exact")
    return Overlay(design, mask[0, 0].roll((design.row, design.column), (0, 1)), _WHITE, 0.3)


def blend(design: Design) -> Trigger:
    """A faint random image over the whole image (Chen et al., 2017)."""
    return Overlay(design, torch.ones(design.shape[1:]), torch.rand(design.shape), 0.1)


TRIGGERS: dict[str, Callable[[Design], Trigger]] = {
    "square": square,
    "stripe": stripe,
    "cross": cross,
    "pixel-block": pixel_block,
    "noise": noise,
    "watermark": watermark,
    "blend": blend,
    "lira": Lira,
}
