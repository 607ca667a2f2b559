"""Make a surrogate data set, in which each class is one style of noise (SuDA, appendix E.4)."""

from collections.abc import Callable, Iterator
from typing import Literal

import torch
from torch import Tensor, nn

from flwr_sepal.methods.suda.stylegan import STYLE_SIZE, StyleGAN2
from flwr_sepal.nn.images import Examples, Shape

Source = Literal["stylegan", "cnn", "noise"]

_LARGEST_SIDE = 64  # larger images are upsampled from this size
_BRIGHTNESS, _CONTRAST = 0.25, 0.35


def _stylegan(shape: Shape, counts: list[int]) -> Iterator[Tensor]:
    generator = StyleGAN2(shape[0], min(max(shape[1:]), _LARGEST_SIDE))
    for count in counts:
        yield generator(0.5 * torch.randn(STYLE_SIZE) + 0.1 * torch.randn(count, STYLE_SIZE))


def _small_cnn(shape: Shape, counts: list[int]) -> Iterator[Tensor]:
    for count in counts:
        layers: list[nn.Module] = [nn.ConvTranspose2d(64, 16, 4)]
        for outputs in (16, 16, shape[0]):
            layers += [nn.LeakyReLU(0.2), nn.ConvTranspose2d(16, 16, 4, 2, 1)]
            layers += [nn.LeakyReLU(0.2), nn.Conv2d(16, outputs, 3, padding=1)]
        for layer in layers:
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
                nn.init.kaiming_normal_(layer.weight)
        latents = 0.5 * torch.randn(64, 1, 1) + 0.3 * torch.randn(count, 64, 1, 1)
        yield nn.Sequential(*layers)(latents)


def _upsampled_noise(shape: Shape, counts: list[int]) -> Iterator[Tensor]:
    for count in counts:
        yield torch.randn(shape[0], 8, 8) + 0.5 * torch.randn(count, shape[0], 8, 8)


_SOURCES: dict[Source, Callable[[Shape, list[int]], Iterator[Tensor]]] = {
    "stylegan": _stylegan,
    "cnn": _small_cnn,
    "noise": _upsampled_noise,
}


@torch.no_grad()
def make_surrogate(
    shape: Shape, classes: int, size: int = 2000, source: Source = "stylegan"
) -> Examples:
    """Generate `size` byte images, spread evenly over the classes, from torch's random state."""
    labels = (torch.arange(size) % classes).sort().values
    styles = []
    for raw in _SOURCES[source](shape, labels.bincount().tolist()):
        resized = nn.functional.interpolate(raw, shape[1:], mode="bilinear")
        # An untrained generator has no notion of range: without this, whole classes clip to black.
        styles.append((resized - resized.mean()) / resized.std(correction=0).clamp_min(1e-6))
    pixels = (_BRIGHTNESS + _CONTRAST * torch.cat(styles)).clamp(0, 1)
    return Examples((pixels * 255).round().to(torch.uint8), labels)
