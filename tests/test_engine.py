"""The quick paths of the search give what the simple ones do."""

import pytest
import torch
from helpers import nudged
from torch import nn

from flwr_sepal.models import MODELS
from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.engine import Engine
from flwr_sepal.nn.folding import Folded
from flwr_sepal.nn.runtime import default_device, seeded
from flwr_sepal.nn.weights import is_statistic
from flwr_sepal.triggers.probes import Probes
from flwr_sepal.triggers.shifts import BROAD, CLASSWISE, FINE, reactions_of_all, search, search_each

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


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("name", ["cnn", "lenet", "resnet10", "forked", "branching"])
def test_a_panel_computes_what_its_models_do(name, stacked):
    odd = {"forked": Forked, "branching": Branching}
    model = odd[name]() if name in odd else MODELS[name](SHAPE, 5)
    classifier = Classifier(model, SHAPE, 0.4, 0.3).to(default_device())
    engine, weights = Engine(classifier, stacked), versions(model, 3)
    images = torch.rand(3, 4, *SHAPE).to(classifier.device)
    (panel,) = engine.panels(weights.__getitem__, 3, 4)
    expected = [
        classifier.load(each).logits(own) for each, own in zip(weights, images, strict=True)
    ]
    tolerance = 1e-2 if images.is_cuda else 1e-4
    torch.testing.assert_close(
        panel.run(images), torch.stack(expected), rtol=tolerance, atol=tolerance
    )
    assert engine.stacked == (stacked and name != "branching")


def test_only_what_can_be_folded_is():
    assert len(Folded(Classifier(MODELS["cnn"](SHAPE, 5), SHAPE)).pairs) == 3
    assert not Folded(Classifier(Forked(), SHAPE)).pairs


@pytest.mark.parametrize("family", [FINE, BROAD, CLASSWISE], ids=["fine", "broad", "classwise"])
def test_a_batched_search_finds_what_single_ones_do(family):
    model = MODELS["cnn"](SHAPE, 5)
    classifier, (origin, *weights) = Classifier(model, SHAPE), versions(model, 4)
    simple, batched = Engine(classifier, stacked=False), Engine(classifier, stacked=True)
    probes, reference, single = Probes.make(classifier), simple.model(origin), []
    for each in weights:
        with seeded(0):
            single.append(search(simple.model(each), reference, probes, family)[0])
    (panel,) = batched.panels(weights.__getitem__, 3, 10)
    with seeded(0):
        together = [shifts[0] for shifts in search_each(panel, reference, probes, family)]
    for one, other in zip(single, together, strict=True):
        assert (one.target, one.gain) == (other.target, pytest.approx(other.gain, rel=0.05))
        assert torch.cosine_similarity(one.pattern.flatten(), other.pattern.flatten(), 0) > 0.98
    shown = probes.lookalikes, torch.stack([shift.pattern for shift in single])
    replays = (
        reactions_of_all(e.panels(weights.__getitem__, 3, 10), *shown) for e in (simple, batched)
    )
    torch.testing.assert_close(*replays, rtol=1e-3, atol=1e-4)
