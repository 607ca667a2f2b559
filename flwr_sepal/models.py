"""The built-in classifiers, for any image shape and class count, and the way to name others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import Tensor, nn

from flwr_sepal.errors import SetupError, suggest
from flwr_sepal.factories import Factory
from flwr_sepal.nn.images import Shape


def _convolution(inputs: int, outputs: int, stride: int = 1, size: int = 3) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False),
        nn.BatchNorm2d(outputs),
    ]


def cnn(shape: Shape, classes: int) -> nn.Module:
    """Three stride-2 convolution blocks and one hidden dense layer."""
    channels, height, width = shape
    layers: list[nn.Module] = []
    for outputs in (16, 32, 64):
        layers += [*_convolution(channels, outputs, stride=2), nn.ReLU(inplace=True)]
        channels, height, width = outputs, (height + 1) // 2, (width + 1) // 2
    dense = [nn.Linear(channels * height * width, 96), nn.ReLU(), nn.Linear(96, classes)]
    return nn.Sequential(*layers, nn.Flatten(), *dense)


def lenet(shape: Shape, classes: int) -> nn.Module:
    """LeNet-5 (LeCun et al., 1998) with ReLU and max pooling. It has no BatchNorm."""
    channels, height, width = shape
    if min(height, width) < 16:
        raise SetupError("model=lenet needs images of 16 pixels a side or more; choose model=cnn")
    layers: list[nn.Module] = []
    for outputs in (6, 16):
        layers += [nn.Conv2d(channels, outputs, 5), nn.MaxPool2d(2), nn.ReLU()]
        channels, height, width = outputs, (height - 4) // 2, (width - 4) // 2
    dense = [nn.Linear(channels * height * width, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), *dense, nn.Linear(84, classes))


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *_convolution(inputs, outputs, stride),
            nn.ReLU(inplace=True),
            *_convolution(outputs, outputs),
        )
        self.shortcut = nn.Sequential(
            *(_convolution(inputs, outputs, stride, size=1) if stride > 1 else [])
        )

    def forward(self, images: Tensor) -> Tensor:
        return nn.functional.relu(self.body(images) + self.shortcut(images))


def resnet(depths: Sequence[int], width: int, shape: Shape, classes: int) -> nn.Module:
    """ResNet (He et al., 2016) with the 3x3 stem that small images call for."""
    layers = [*_convolution(shape[0], width), nn.ReLU(inplace=True)]
    channels = width
    for stage, depth in enumerate(depths):
        for _ in range(depth):
            outputs = width << stage
            layers.append(_Residual(channels, outputs, stride=outputs // channels))
            channels = outputs
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)]
    return nn.Sequential(*layers, *head)


def vgg(stages: Sequence[Sequence[int]], shape: Shape, classes: int) -> nn.Module:
    """VGG (Simonyan and Zisserman, 2014) with BatchNorm and three dense layers."""
    layers: list[nn.Module] = []
    channels = shape[0]
    for stage in stages:
        for outputs in stage:
            layers += [*_convolution(channels, outputs), nn.ReLU(inplace=True)]
            channels = outputs
        layers.append(nn.MaxPool2d(2, ceil_mode=True))
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    hidden = [nn.Linear(channels, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU()]
    return nn.Sequential(*layers, *hidden, nn.Linear(512, classes))


@dataclass(frozen=True)
class BuiltIn:
    build: Callable[[Shape, int], nn.Module]
    summary: str
    paper: str = ""

    def __call__(self, shape: Shape, classes: int) -> nn.Module:
        return self.build(shape, classes)


def _resnet(*depths: int, width: int = 64) -> BuiltIn:
    summary = f"ResNet-{2 * sum(depths) + 2}, with a 3x3 stem of {width} channels for small images."
    return BuiltIn(partial(resnet, depths, width), summary, "He et al., 2016")


def _vgg(*stages: Sequence[int]) -> BuiltIn:
    summary = f"VGG-{sum(map(len, stages)) + 3} with BatchNorm."
    return BuiltIn(partial(vgg, stages), summary, "Simonyan and Zisserman, 2014")


MODELS = {
    "cnn": BuiltIn(cnn, "Three convolution blocks and a dense layer; quick on a CPU."),
    "lenet": BuiltIn(lenet, "LeNet-5 with ReLU and no BatchNorm.", "LeCun et al., 1998"),
    "resnet8": _resnet(1, 1, 1, width=16),
    "resnet10": _resnet(1, 1, 1, 1),
    "resnet18": _resnet(2, 2, 2, 2),
    "resnet34": _resnet(3, 4, 6, 3),
    "vgg9": _vgg((32, 64), (128, 128), (256, 256)),
    "vgg19": _vgg((64,) * 2, (128,) * 2, (256,) * 4, (512,) * 4, (512,) * 4),
}


def check_name(name: str) -> None:
    if ":" not in name and name not in MODELS:
        raise SetupError(
            f"model={name!r} is no built-in model or module:factory; {suggest(name, MODELS)}"
        )


def build_model(name: str, shape: Shape, classes: int, keep_defaults: bool = False) -> nn.Module:
    """Make a built-in model, or call a `module:factory`. See `Factory.build`."""
    check_name(name)
    if name in MODELS:
        return MODELS[name](shape, classes)
    model = Factory.parse(name, Path.cwd()).build(shape, classes, keep_defaults)
    if not isinstance(model, nn.Module):
        raise SetupError(f"model={name!r} returns a {type(model).__name__}, not a torch.nn.Module")
    return model
