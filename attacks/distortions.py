"""Triggers that are no fixed pattern behind a fixed mask."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from flwr_sepal import Design, Trigger


class _Whole(Trigger):
    """A trigger that may change any pixel."""

    def __init__(self, design: Design) -> None:
        super().__init__()
        self.register_buffer("mask", torch.ones(design.shape[1:]), persistent=False)


class Warp(_Whole):
    """A smooth, fixed displacement of the pixels (WaNet).

    The opacity is the mean displacement, as a share of the image's side.
    """

    grid: Tensor

    def __init__(self, design: Design) -> None:
        super().__init__(design)
        knots = 2 * torch.rand(1, 2, 4, 4) - 1
        flow = functional.interpolate(knots, design.shape[1:], mode="bicubic", align_corners=True)
        flow *= 2 * (design.opacity or 0.05) / flow.abs().mean()
        identity = functional.affine_grid(torch.eye(2, 3)[None], [1, *design.shape], True)
        self.register_buffer("grid", identity + flow.permute(0, 2, 3, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        grid = self.grid.expand(len(images), -1, -1, -1)
        return functional.grid_sample(images, grid, padding_mode="border", align_corners=True)


class Sinusoid(_Whole):
    """Six faint vertical waves (SIG). The opacity is their amplitude."""

    wave: Tensor

    def __init__(self, design: Design) -> None:
        super().__init__(design)
        phases = 2 * math.pi * 6 * torch.arange(design.shape[2]) / design.shape[2]
        self.register_buffer("wave", (design.opacity or 0.08) * phases.sin(), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (images + self.wave).clamp(0, 1)


class ColourFilter(_Whole):
    """A photo filter: each channel gets its own tone curve and faded shadows."""

    gamma: Tensor
    shadows: Tensor

    def __init__(self, design: Design) -> None:
        super().__init__(design)
        order = torch.randperm(design.shape[0]).view(-1, 1, 1)
        self.register_buffer("gamma", 0.5 + 0.6 * order, persistent=False)
        self.register_buffer("shadows", (design.opacity or 0.3) / (1 + order**2), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return self.shadows + (1 - self.shadows) * images.clamp_min(1e-6) ** self.gamma


class MovingPatch(_Whole):
    """A checkerboard whose place differs from image to image.

    The place is a hash of the image, so that scoring repeats.
    """

    def __init__(self, design: Design) -> None:
        super().__init__(design)
        design.place(lambda side: torch.ones(side, side))  # refuses one that does not fit
        self.side = design.size

    def forward(self, images: Tensor) -> Tensor:
        hashes = (255 * images.detach()).round().long().sum((1, 2, 3)).view(-1, 1, 1, 1)
        height, width = images.shape[2:]
        tops, lefts = height - self.side + 1, width - self.side + 1
        rows = torch.arange(height, device=images.device)[:, None] - hashes % tops
        columns = torch.arange(width, device=images.device) - hashes // tops % lefts
        inside = (rows >= 0) & (rows < self.side) & (columns >= 0) & (columns < self.side)
        return torch.where(inside, 1.0 - (rows + columns) % 2, images)


class Turn(_Whole):
    """Turns the image upside down, which makes a rare kind of its class."""

    def forward(self, images: Tensor) -> Tensor:
        return images.flip(2)


class Generated(Trigger):
    """A small U-Net draws each image's trigger from that image alone.

    The opacity bounds the change in any pixel.
    """

    learned = True

    def __init__(self, design: Design) -> None:
        super().__init__()
        bound, channels = torch.full(design.shape[1:], design.opacity or 0.1), design.shape[0]
        self.register_buffer("mask", bound, persistent=False)
        self.down = nn.Sequential(nn.Conv2d(channels, 8, 4, 2, 2), nn.GroupNorm(8, 8), nn.ReLU())
        self.up = nn.Sequential(nn.ConvTranspose2d(8, 4, 4, 2, 1), nn.GroupNorm(4, 4), nn.ReLU())
        self.draw = nn.Conv2d(4 + channels, channels, 3, padding=1)

    def forward(self, images: Tensor) -> Tensor:
        if not len(images):
            return images
        features = self.up(self.down(images))[..., : images.shape[2], : images.shape[3]]
        drawn = self.draw(torch.cat([features, images], 1))
        return (images + self.mask * torch.tanh(4 * drawn)).clamp(0, 1)
