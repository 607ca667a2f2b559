"""Small models with the habits that real ones have. All take images of `SHAPE`."""

from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

SHAPE = (3, 8, 8)


class Net(nn.Module):
    """`finish` gets the model and its features, and returns its outputs."""

    def __init__(self, finish=lambda net, features: net.head(features), classes=5):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.deep, self.finish = nn.Conv2d(4, 2, 3, 2, 1), finish
        self.head, self.side = nn.Linear(32, classes), nn.Linear(32, classes)

    def features(self, images):
        return self.deep(self.norm(self.conv(images)).relu()).tanh().flatten(1)

    def forward(self, images):
        return self.finish(self, self.features(images))


@dataclass
class Record:
    hidden: torch.Tensor
    logits: torch.Tensor
    loss: None = None


Pair = namedtuple("Pair", "aux_logits scores")

OUTPUTS = {
    "dict": lambda net, h: {"features": h, "out": net.head(h)},
    "nested": lambda net, h: {"maps": [h.view(-1, 2, 4, 4)], "heads": {"label": net.head(h)}},
    "logits first": lambda net, h: (net.head(h), h),
    "features first": lambda net, h: [nn.functional.normalize(h), net.head(h)],
    "with its answers": lambda net, h: (net.head(h).argmax(1), net.head(h), h.mean()),
    "attribute": lambda net, h: SimpleNamespace(logits=net.head(h), other=net.side(h)),
    "dataclass": lambda net, h: Record(h, net.head(h)),
    "two heads": lambda net, h: (net.head(h), net.side(h)),
    "named heads": lambda net, h: Pair(net.side(h), net.head(h)),
    "auxiliary": lambda net, h: (net.side(h), net.head(h)) if net.training else net.head(h),
    "unsqueezed": lambda net, h: net.head(h)[..., None, None],
    "squeezed": lambda net, h: net.head(h).squeeze(),
    "sigmoids": lambda net, h: {"a": net.head(h).sigmoid(), "b": net.side(h).sigmoid()},
}


class Remembering(Net):
    def features(self, images):
        self.latest = {"features": [super().features(images)]}
        return self.latest["features"][0]


class NoGrad(Net):
    @torch.no_grad()
    def features(self, images):
        self.deep.weight.clamp_(-9, 9)
        return super().features(images)


class HalfFrozen(Net):
    def features(self, images):
        with torch.no_grad():
            frozen = super().features(images)
        return (frozen + super().features(images)) / 2


class Inferring(Net):
    def features(self, images):
        with torch.inference_mode():
            features = super().features(images)
        return features.clone()


class Detaching(Net):
    def features(self, images):
        return super().features(images.data).detach()


class Overwriting(Net):
    def features(self, images):
        return super().features(images.mul_(2) / 2)


class Caching(Net):
    """Derives a weight once for evaluation."""

    kept = None

    def train(self, mode=True):
        self.kept = None if mode else self.kept
        return super().train(mode)

    def forward(self, images):
        self.kept = self.head.weight.T.clone() if self.kept is None else self.kept
        return self.features(images) @ self.kept + self.head.bias


class Listing(Net):
    """Reaches its layers and weights through plain lists."""

    def __init__(self):
        super().__init__()
        self.layers, self.last = [self.conv, self.norm], list(self.head.parameters())

    def forward(self, images):
        maps = self.layers[1](self.layers[0](images)).relu()
        return nn.functional.linear(self.deep(maps).tanh().flatten(1), *self.last)


class Checkpointing(Net):
    def forward(self, images):
        return checkpoint(self.head, self.features(images), use_reentrant=False)


def weight_normed(norm):
    model = Net()
    norm(model.conv), norm(model.head)
    return model


HABITS = {
    "kept activations": Remembering,
    "no_grad": NoGrad,
    "partly no_grad": HalfFrozen,
    "inference mode": Inferring,
    "detach": Detaching,
    "writes to inputs": Overwriting,
    "cache": Caching,
    "plain lists": Listing,
    "checkpointing": Checkpointing,
}
"""Each computes what `Net` does, with the same weights."""

WEIGHT_NORMS = {"old": nn.utils.weight_norm, "new": parametrizations.weight_norm}


class PreActivation(nn.Module):
    """A pre-activation ResNet (He et al., 2016), whose shortcuts pass BatchNorm by."""

    def __init__(self, blocks=2):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 6, 3, padding=1, bias=False), nn.BatchNorm2d(6)
        self.blocks = nn.ModuleList(
            nn.Sequential(*self._unit(), *self._unit()) for _ in range(blocks)
        )
        self.head = nn.Linear(6, 5)

    @staticmethod
    def _unit():
        return nn.BatchNorm2d(6), nn.ReLU(), nn.Conv2d(6, 6, 3, padding=1, bias=False)

    def forward(self, images):
        maps = self.stem(images)
        for block in self.blocks:
            shortcut, maps = maps, block(maps)
            maps += shortcut
        return self.head(self.norm(maps).relu().mean((2, 3)))


@torch.no_grad()
def lived_in(model, shape):
    """Give a model weights like trained ones: none is zero or one, and BatchNorm's statistics are
    near those of its inputs, so that no layer is switched off."""
    for weight in model.parameters():
        if weight.ndim < 2 or weight.eq(weight.flatten()[0]).all():
            weight.add_(0.2 * torch.randn_like(weight))
    for layer in model.eval().modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.train().momentum = 1.0
    model(torch.rand(6, *shape))
    for layer in model.eval().modules():
        if isinstance(layer, nn.BatchNorm2d) and layer.track_running_stats:
            layer.running_var += layer.running_var.mean()
    return model


def logits_and_slope(model, images):
    """Return a model's logits, and the gradient of a weighted sum of them in the images."""
    logits = model(leaf := images.clone().requires_grad_())
    total = (logits * torch.arange(logits.shape[-1], device=logits.device).cos()).sum()
    return logits.detach(), torch.autograd.grad(total, leaf)[0]
