"""Whatever a model returns and however it computes it, its `Classifier` gives the same logits."""

import copy
import threading
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from odd_models import (
    HABITS,
    OUTPUTS,
    SHAPE,
    WEIGHT_NORMS,
    Caching,
    Net,
    lived_in,
    logits_and_slope,
    weight_normed,
)
from torch import nn

from flwr_sepal.errors import SetupError
from flwr_sepal.models import cnn
from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.copying import copy_model
from flwr_sepal.nn.engine import Engine
from flwr_sepal.nn.intake import as_classifier, as_pixels
from flwr_sepal.nn.runtime import default_device, gpu_count, seeded, with_gradients
from flwr_sepal.nn.weights import snapshot

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")


def assert_computes(classifier, weights, expected):
    """By itself, in a copy and in an engine, on one image and on several."""
    engine = Engine(classifier)
    models = engine.model(weights), classifier.load(weights), copy.deepcopy(classifier)
    for images in torch.rand(4, *SHAPE).split(3):
        for model in models:
            torch.testing.assert_close(
                logits_and_slope(model, images), logits_and_slope(expected, images)
            )
            torch.testing.assert_close(model(images), expected(images))


@pytest.mark.parametrize("name", [*OUTPUTS, *HABITS])
def test_logits_and_gradients_are_those_of_the_plain_model(name):
    model, plain = Net(OUTPUTS[name]) if name in OUTPUTS else HABITS[name](), lived_in(Net(), SHAPE)
    model(torch.rand(2, *SHAPE))
    classifier = Classifier(model, SHAPE)
    assert (classifier.classes, classifier.multi_label) == (5, name == "sigmoids")
    assert classifier.is_plain == (name in [*HABITS, "auxiliary", "squeezed"])
    assert_computes(classifier, snapshot(plain), plain)

    images = torch.rand(3, *SHAPE)
    with classifier.trainable():
        logits = classifier(images)
        logits.square().sum().backward()
        plain.train()(images).square().sum().backward()
        torch.testing.assert_close(logits, plain(images))
        torch.testing.assert_close(classifier.model.conv.weight.grad, plain.conv.weight.grad)


@pytest.mark.slow
def test_a_compiled_model():
    other, wrap = lived_in(cnn(SHAPE, 5), SHAPE), torch.compile
    assert_computes(Classifier(wrap(cnn(SHAPE, 5)), SHAPE), snapshot(wrap(other)), other)


@pytest.mark.parametrize("norm", WEIGHT_NORMS.values(), ids=WEIGHT_NORMS)
def test_weight_norm(norm):
    other = lived_in(weight_normed(norm), SHAPE)
    assert_computes(Classifier(weight_normed(norm), SHAPE), snapshot(other), other)


@pytest.mark.parametrize(
    "finish", [torch.clone, torch.flatten, torch.sigmoid, torch.Tensor.sigmoid_]
)
def test_one_logit_is_two_classes_however_sure_the_model_is(finish):
    model, plain = Net(lambda net, h: finish(net.head(h)), 1), lived_in(Net(classes=1), SHAPE)
    plain.head.bias.data += 40
    classifier = Classifier(model, SHAPE)
    assert (classifier.classes, classifier.multi_label) == (2, False)
    assert_computes(classifier, snapshot(plain), lambda x: nn.functional.pad(plain(x), (1, 0)))


@pytest.mark.parametrize("casts", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions_are_searched_in_float32(dtype, casts):
    model = lived_in(Net(), SHAPE).to(dtype)
    plain = copy.deepcopy(model).float()
    if casts:
        model.register_forward_pre_hook(lambda _, inputs: inputs[0].to(dtype))
    assert_computes(Classifier(model, SHAPE), snapshot(model), plain)
    assert model.head.weight.dtype == dtype


def test_an_output_function_picks_among_heads():
    model = lived_in(Net(lambda net, h: (net.head(h)[:, :3], net.side(h).softmax(1))), SHAPE)
    with pytest.raises(SetupError, match=r"\[3, 3\], \[3, 5\].*unclear.*output="):
        Classifier(model, SHAPE)
    classifier = as_classifier(model, SHAPE, 0, 1, lambda outputs: outputs[1]).cpu()
    assert_computes(classifier, snapshot(model), lambda x: model(x)[1].log())


class Locked(Net):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class Enclosing(Net):
    def __init__(self):
        super().__init__(lambda _, features: self.head(features))


class Stubborn(Caching):
    train = Net.train


@pytest.mark.parametrize(
    ("make", "output", "cause"),
    [
        (lambda: nn.Conv2d(3, 2, 1), None, r"\[3, 2, 8, 8\].*column for each class.*output="),
        (lambda: Net(lambda net, h: net.head(h).argmax(1)), None, "column for each class"),
        (lambda: Net(lambda net, h: (net.head(h), net.head(h) @ net.side.weight)), None, "unclear"),
        (Net, lambda outputs: outputs.logits, "output= fails on the Tensor"),
        (Net, "logits", "must be a function"),
        (Locked, None, "cannot be copied.*lock"),
        (Enclosing, None, "original's weights"),
        (Stubborn, None, "'head.weight' in its first pass only"),
        (lambda: Net(lambda net, h: net.head(torch.tensor(h.tolist()))), None, "has none"),
        (lambda: Net(lambda net, h: net.head(torch.tensor(h.cpu().numpy()))), None, "it fails"),
    ],
)
def test_what_cannot_be_searched_is_refused(make, output, cause):
    with pytest.raises(SetupError, match=cause):
        Engine(as_classifier(make(), SHAPE, 0, 1, output))


def test_a_straight_through_estimator_keeps_its_gradient():
    def rounded(net, features):
        with torch.no_grad():
            error = features.round(decimals=1) - features
        return net.head(features + error)

    model, images = Net(rounded).eval(), torch.rand(2, *SHAPE)
    slopes = [logits_and_slope(each, images)[1] for each in (model, Classifier(model, SHAPE))]
    torch.testing.assert_close(*slopes)


@pytest.mark.parametrize(
    "mode", [nullcontext, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_mode_does_not_matter(mode):
    with mode():
        model, images = Net().eval(), torch.rand(4, *SHAPE)
        before = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        classifier = as_classifier(model, SHAPE, 0.0, 1.0)
        clean = as_pixels(images, torch.arange(4), classifier, "data")
        searched, plain = Engine(classifier).model(snapshot(model)), copy_model(model)
        with classifier.trainable():
            classifier(clean.images).sum().backward()
        with with_gradients():
            found = logits_and_slope(searched, clean.images)
        assert before == (torch.is_grad_enabled(), torch.is_inference_mode_enabled())
    tolerance = {"atol": 0.05, "rtol": 0.05} if clean.images.is_cuda else {}
    expected = logits_and_slope(plain.to(classifier.device), clean.images)
    torch.testing.assert_close(found, expected, **tolerance)


def test_rows_of_labels_become_the_one_that_the_model_ranks_highest():
    model, images = Net(lambda net, h: h[:, :3] * 0 + torch.arange(3.0)), torch.rand(4, *SHAPE)
    classifier = Classifier(model, SHAPE)
    assert as_pixels(images[:3], torch.eye(3), classifier, "data").labels.tolist() == [0, 1, 2]
    assert not classifier.multi_label
    marks = torch.tensor([[1, 1, 0], [0, 0, 0], [1, 0, 0], [1, 0, 1]])
    clean = as_pixels(images, marks.bool(), classifier, "data")
    assert (clean.labels.tolist(), classifier.multi_label) == ([1, 0, 2], True)
    assert clean.images.equal(images[[0, 2, 3]])
    for wrong in (marks / 2, marks * 2, marks[:3], marks * 0):
        with pytest.raises(SetupError, match=r"a row of 0 and 1|marks no class"):
            as_pixels(images, wrong, classifier, "data")


def test_a_gpu_whose_driver_is_too_old_is_not_touched():
    with (
        mock.patch.multiple(
            torch.cuda,
            device_count=lambda: 1,
            is_available=lambda: False,
            get_rng_state=mock.Mock(side_effect=RuntimeError("the driver is too old")),
        ),
        seeded(0),
    ):
        assert (gpu_count(), default_device().type) == (0, "cpu")


@pytest.mark.parametrize("name", ["dict", "sigmoids"])
def test_only_a_multi_label_model_must_keep_the_level_of_its_logits(name):
    divergence, taught = Classifier(Net(OUTPUTS[name]), SHAPE).divergence, torch.randn(4, 5)
    least = divergence(taught, taught)
    assert divergence(taught.flip(1), taught) > least
    assert (divergence(taught + 1, taught) > least + 1e-3) == (name == "sigmoids")
