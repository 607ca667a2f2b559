"""Small models of the kinds that people federate. Each trains in a fraction of a second."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from flwr_sepal.models import cnn
from flwr_sepal.nn.images import Shape

Norm = Callable[[int], nn.Module]


def _with_head(body: list[nn.Module], shape: Shape, classes: int, hidden: int = 0) -> nn.Module:
    features = nn.Sequential(*body, nn.Flatten())
    width = features.eval()(torch.zeros(1, *shape)).shape[1]
    dense = [nn.Linear(width, hidden), nn.ReLU()] if hidden else []
    return nn.Sequential(features, *dense, nn.Linear(hidden or width, classes)).train()


def _block(inputs: int, outputs: int, stride: int, norm: Norm, size: int = 3) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, stride, size // 2), norm(outputs), nn.ReLU()]


def mlp(shape: Shape, classes: int) -> nn.Module:
    first = nn.Linear(shape[0] * shape[1] * shape[2], 96)
    return _with_head([nn.Flatten(), first, nn.ReLU()], shape, classes, 48)


def two_blocks(norm: Norm, shape: Shape, classes: int) -> nn.Module:
    body = [*_block(shape[0], 16, 2, norm, 5), *_block(16, 24, 2, norm)]
    return _with_head(body, shape, classes, 48)


class _Skip(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return torch.relu(input + super().forward(input))


def resnet(shape: Shape, classes: int) -> nn.Module:
    norm = nn.BatchNorm2d
    skip = _Skip(*_block(32, 32, 1, norm), nn.Conv2d(32, 32, 3, 1, 1), norm(32))
    body = [*_block(shape[0], 16, 2, norm), *_block(16, 32, 2, norm), skip, nn.AdaptiveAvgPool2d(2)]
    return _with_head(body, shape, classes)


def depthwise(shape: Shape, classes: int) -> nn.Module:
    norm = nn.BatchNorm2d
    spatial = [nn.Conv2d(32, 32, 3, 2, 1, groups=32), norm(32), nn.ReLU6()]
    body = [*_block(shape[0], 32, 2, norm), *spatial, *_block(32, 32, 1, norm, 1)]
    return _with_head(body, shape, classes)


class ViT(nn.Module):
    """One transformer layer over a 4x4 grid of patches."""

    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(shape[0], 32, shape[1] // 4, shape[1] // 4)
        self.places = nn.Parameter(0.3 * torch.randn(16, 32))
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True, norm_first=True)
        self.head = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, classes))

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.patches(2 * images - 1).flatten(2).transpose(1, 2) + self.places
        logits: Tensor = self.head(self.layer(tokens).mean(1))
        return logits


def pooled(shape: Shape, classes: int) -> nn.Module:
    body: list[nn.Module] = []
    for inputs, outputs in ((shape[0], 8), (8, 16)):
        body += [nn.Conv2d(inputs, outputs, 3, 1, 1), nn.MaxPool2d(2), nn.GELU()]
    return _with_head([*body, nn.Dropout(0.1)], shape, classes, 48)


def mixer(shape: Shape, classes: int) -> nn.Module:
    """An MLP-Mixer over a 4x4 grid: one layer mixes the patches, and one the channels."""
    patches = nn.Conv2d(shape[0], 24, shape[1] // 4, shape[1] // 4)
    across = _Skip(nn.LayerNorm(16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
    within = _Skip(nn.Conv1d(24, 48, 1), nn.GELU(), nn.Conv1d(48, 24, 1))
    return _with_head([patches, nn.Flatten(2), across, within], shape, classes)


MODELS: dict[str, Callable[[Shape, int], nn.Module]] = {
    "mlp": mlp,
    "no-norm": partial(two_blocks, nn.Identity),
    "batch-norm": partial(two_blocks, nn.BatchNorm2d),
    "group-norm": partial(two_blocks, partial(nn.GroupNorm, 4)),
    "cnn": cnn,
    "resnet": resnet,
    "depthwise": depthwise,
    "vit": ViT,
    "pooled": pooled,
    "mixer": mixer,
}
