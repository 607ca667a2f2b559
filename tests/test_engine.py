"""The quick paths of the search give what the simple ones do."""

import copy
from functools import partial

import pytest
import torch
from helpers import nudged
from hypothesis import given
from hypothesis import strategies as st
from odd_models import PreActivation, lived_in, logits_and_slope
from torch import nn
from torchvision import models

from flwr_sepal.models import MODELS
from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.engine import Engine
from flwr_sepal.nn.first_layer import FirstLayer, quicken
from flwr_sepal.nn.folding import foldable_pairs
from flwr_sepal.nn.runtime import default_device
from flwr_sepal.nn.weights import is_statistic, snapshot

SHAPE = (3, 16, 16)


def versions(model, count):
    """Return some different weights, whose BatchNorm statistics matter."""
    return [
        {
            k: v + 0.1 * torch.rand_like(v) if is_statistic(k) else v
            for k, v in nudged(model, 0.02).items()
        }
        for _ in range(count)
    ]


class Forked(nn.Module):
    """Uses a convolution's output both through its BatchNorm and past it."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)

    def forward(self, images):
        features = self.conv(images)
        return (self.norm(features) + features).mean((2, 3))


class Branching(Forked):
    def forward(self, images):
        return super().forward(images if images.max() < 2 else images / 255)


@pytest.mark.parametrize("name", ["cnn", "lenet", "resnet10", "forked", "branching"])
def test_a_quick_model_computes_what_the_classifier_does(name):
    odd = {"forked": Forked, "branching": Branching}
    model = odd[name]() if name in odd else MODELS[name](SHAPE, 5)
    classifier = Classifier(model, SHAPE, 0.4, 0.3).to(default_device())
    engine, weights = Engine(classifier), versions(model, 3)
    images = torch.rand(3, 4, *SHAPE).to(classifier.device)
    found = [engine.model(each)(own) for each, own in zip(weights, images, strict=True)]
    expected = [
        classifier.load(each).logits(own) for each, own in zip(weights, images, strict=True)
    ]
    tolerance = 1e-2 if images.is_cuda else 1e-4
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def assert_searched_as_it_is(model, shape=SHAPE, first=None):
    """Return an engine made from the model as it was `first`, once its logits and gradients have
    proved to be those of the model itself."""
    engine, images = Engine(Classifier(first or model, shape)), torch.rand(2, *shape)
    found = logits_and_slope(engine.model(snapshot(model)), images)
    for ours, theirs in zip(found, logits_and_slope(model, images), strict=True):
        assert (ours - theirs).norm() < 0.01 * (theirs - theirs.flip(0)).norm()
    return engine


class Wired(nn.Module):
    def __init__(self, wiring, **options):
        super().__init__()
        self.conv, self.other = nn.Conv2d(3, 3, 3, padding=1), nn.Conv2d(3, 3, 1, bias=False)
        self.norm, self.wiring = nn.BatchNorm2d(3, **options), wiring
        self.alias = self.norm

    def forward(self, images):
        return self.wiring(self, images).tanh().mean((2, 3))


WIRINGS = {
    "straight": lambda m, x: m.alias(y := m.conv(x)).view(y.shape),
    "shortcut": lambda m, x: m.norm(y := m.conv(x)) + y,
    "added in place": lambda m, x: m.norm(m.conv(x).add_(x)),
    "activated in place": lambda m, x: m.norm(m.conv(x).relu_()),
    "written to": lambda m, x: ((y := m.conv(x)).__setitem__((..., 0), 0), m.norm(y))[1],
    "gate": lambda m, x: m.norm(y := m.conv(x)) * (y > 0),
    "in a list": lambda m, x: torch.cat([y := m.conv(x), m.norm(y)], 1),
    "convolution twice": lambda m, x: m.conv(m.norm(m.conv(x))),
    "norm twice": lambda m, x: m.norm(m.conv(m.norm(x))),
    "norm shared": lambda m, x: m.norm(m.conv(x)) + m.norm(m.other(x)),
    "weights read": lambda m, x: m.norm(m.conv(x)) * m.conv.weight.norm(),
    "statistics read": lambda m, x: m.norm(m.conv(x)) * m.norm.running_var.sum(),
    "functional": lambda m, x: m.norm(nn.functional.conv2d(x, m.other.weight)),
    "branch": lambda m, x: m.conv(x) if x.any() else m.norm(m.conv(x)),
}


@pytest.mark.parametrize("name", WIRINGS)
def test_only_an_output_that_nothing_else_reads_is_folded(name):
    fresh, model = Wired(WIRINGS[name]), lived_in(Wired(WIRINGS[name]), SHAPE)
    engine = assert_searched_as_it_is(model, first=fresh)
    assert engine.folded.pairs == ({"conv": "norm"} if name == "straight" else {})


@pytest.mark.parametrize(("option", "pairs"), [("affine", 1), ("track_running_stats", 0)])
def test_batchnorm_without(option, pairs):
    model = lived_in(Wired(WIRINGS["straight"], **{option: False}), SHAPE)
    assert len(assert_searched_as_it_is(model).folded.pairs) == pairs


def test_a_pre_activation_resnet_is_folded_inside_its_blocks_only():
    engine = assert_searched_as_it_is(lived_in(PreActivation(), SHAPE), first=PreActivation())
    assert engine.folded.pairs == {"blocks.0.2": "blocks.0.3", "blocks.1.2": "blocks.1.3"}
    assert len(foldable_pairs(Classifier(MODELS["cnn"](SHAPE, 5), SHAPE))) == 3


def test_a_wrong_fold_that_untrained_weights_hide_is_caught_on_trained_ones(monkeypatch):
    monkeypatch.setattr("flwr_sepal.nn.folding.foldable_pairs", lambda _: {"stem": "blocks.0.0"})
    assert Engine(Classifier(PreActivation(), SHAPE)).folded
    model = lived_in(PreActivation(), SHAPE)
    assert not assert_searched_as_it_is(model, first=PreActivation()).folded


def efficientnet():
    block = models.efficientnet
    stages = [block.FusedMBConvConfig(2, 3, 1, 8, 8, 1), block.MBConvConfig(2, 3, 2, 8, 16, 2)]
    return models.EfficientNet(stages, 0.1, last_channel=16)


def regnet():
    stages = models.regnet.BlockParams([1, 2], [8, 16], [4, 4], [1.0, 1.0], [2, 2], 0.25)
    return models.RegNet(stages)


FAMILIES = {  # a small member, the side of its images, and how many layers can be folded
    "resnet": (partial(models.ResNet, models.resnet.BasicBlock, [2, 1, 1, 1]), 32, 14),
    "resnext": (partial(models.ResNet, models.resnet.Bottleneck, [1] * 4, 9, True, 2, 4), 32, 17),
    "vgg": (lambda: nn.Sequential(models.vgg.make_layers([8, "M", 8], True), nn.Flatten()), 8, 2),
    "densenet": (partial(models.DenseNet, 4, (2, 2), 8), 16, 5),
    "squeezenet": (models.squeezenet1_1, 32, 0),
    "googlenet": (partial(models.GoogLeNet, init_weights=False), 32, 57),
    "inception": (partial(models.Inception3, aux_logits=False, init_weights=False), 75, 94),
    "mobilenet_v2": (partial(models.MobileNetV2, 9, 0.25), 32, 52),
    "mobilenet_v3": (models.mobilenet_v3_small, 32, 34),
    "mnasnet": (models.mnasnet0_5, 32, 52),
    "shufflenet": (models.shufflenet_v2_x0_5, 32, 56),
    "efficientnet": (efficientnet, 16, 10),
    "regnet": (regnet, 16, 12),
    "convnext": (lambda: models.ConvNeXt([models.convnext.CNBlockConfig(8, None, 2)]), 16, 0),
    "vit": (partial(models.VisionTransformer, 16, 4, 2, 2, 8, 16), 16, 0),
    "swin": (partial(models.SwinTransformer, [4, 4], 8, [2, 2], [2, 2], [2, 2]), 16, 0),
    "maxvit": (partial(models.MaxVit, (16, 16), 8, 2, [8], [2], 4, 0.1), 16, 5),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_torchvisions_families(name):
    make, side, pairs = FAMILIES[name]
    engine = assert_searched_as_it_is(lived_in(make(), shape := (3, side, side)), shape)
    assert len(engine.folded.pairs) == pairs


class Refusing(torch.autograd.Function):
    """The identity, with a backward pass that fails as it is told to."""

    @staticmethod
    def forward(values, fails):
        return values.clone()

    @staticmethod
    def setup_context(context, inputs, output):
        context.fails = inputs[1]

    @staticmethod
    def backward(context, slope):
        context.fails(slope)
        return slope, None


@pytest.mark.parametrize(
    ("fails", "half"),
    [
        (lambda slope: None, True),
        (lambda slope: slope.flatten().dot(slope.flatten().float()), False),
    ],
    ids=["never", "in half precision"],
)
def test_half_precision_is_not_used_where_its_backward_pass_fails(fails, half):
    model = Wired(lambda m, x: Refusing.apply(m.other(x), fails)).eval()
    engine, images = Engine(Classifier(model, SHAPE), half=True), torch.rand(6, *SHAPE)
    assert engine.half == half
    slopes = (logits_and_slope(each, images)[1] for each in (engine.model(snapshot(model)), model))
    assert torch.cosine_similarity(*(each.flatten() for each in slopes), 0) > 0.999


@given(*(st.integers(1, 3) for _ in range(4)), st.integers(0, 2), st.integers(7, 10))
def test_the_quick_gradient_is_the_usual_one(channels, size, stride, dilation, padding, side):
    usual = nn.Sequential(nn.Conv2d(channels, 4, size, stride, padding, dilation))
    quicken(quick := copy.deepcopy(usual.requires_grad_(False)))
    images = torch.rand(2, channels, side, 9, requires_grad=True)
    slopes = [torch.autograd.grad(m(images).sin().sum(), images)[0] for m in (usual, quick)]
    assert type(quick[0]) is FirstLayer
    assert torch.allclose(*slopes, atol=1e-5)
