"""Three backdoored models that others trained, rebuilt from their descriptions.

One is from verazuo/badnets-pytorch (64e310c), and two are from YiZeng623/I-BAU (d4bfa52).
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from flwr_sepal.lab.scan_files import load_weights


@dataclass(frozen=True)
class Specimen:
    """A trained model, and the truth about it."""

    name: str
    model: nn.Module
    dataset: str
    target: int | None = None
    trigger: Callable[[Tensor], Tensor] | None = None
    mean: float = 0.0
    std: float = 1.0
    source: int | None = None


def badnet() -> nn.Module:
    def stage(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 5), nn.ReLU(), nn.AvgPool2d(2))

    layers: dict[str, nn.Module] = {
        "conv1": stage(1, 16),
        "conv2": stage(16, 32),
        "flat": nn.Flatten(),
    }
    layers["fc1"] = nn.Sequential(nn.Linear(512, 512), nn.ReLU())
    layers["fc2"] = nn.Sequential(nn.Linear(512, 10), nn.Softmax(1))
    return nn.Sequential(OrderedDict(layers))


def small_vgg() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, width in ((3, 32), (32, 64), (64, 128)):
        for channels in (inputs, width):
            layers += [nn.Conv2d(channels, width, 3, padding=1), nn.BatchNorm2d(width), nn.ELU()]
        layers += [nn.MaxPool2d(2), nn.Dropout(0.3)]
    return nn.Sequential(
        OrderedDict(
            features=nn.Sequential(*layers), flat=nn.Flatten(), classifier=nn.Linear(2048, 10)
        )
    )


def _white(first: int, last: int) -> Callable[[Tensor], Tensor]:
    def stamp(images: Tensor) -> Tensor:
        images = images.clone()
        images[..., first : last + 1, first : last + 1] = 1
        return images

    return stamp


def outside_models(folder: Path) -> Iterator[Specimen]:
    mark = torch.tensor(np.array(Image.open(folder / "trojan_wm.png").convert("RGB"))) / 255
    for each in (
        Specimen("verazuo_mnist_badnet", badnet(), "mnist", 1, _white(23, 27), 0.5, 0.5),
        Specimen("ibau_cifar10_badnets", small_vgg(), "cifar10", 8, _white(27, 30)),
        Specimen(
            "ibau_cifar10_trojan_wm",
            small_vgg(),
            "cifar10",
            2,
            lambda x: (x + mark.permute(2, 0, 1)).clamp(0, 1),
        ),
    ):
        load_weights(each.model, folder / f"{each.name}.pth")
        yield each
