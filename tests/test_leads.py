"""The mathematics under the default defense."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import Size, nn

from benchmarks.population.fit import Leads, fit
from flwr_sepal.methods.sepal import scorer
from flwr_sepal.methods.sepal.history import Entry, Profiles
from flwr_sepal.methods.sepal.leads import split
from flwr_sepal.nn.batchnorm import Calibration
from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.runtime import seeded
from flwr_sepal.nn.whitening import Whitener
from flwr_sepal.triggers.candidates import BroadVeils, FaintVeils, resumed
from flwr_sepal.triggers.search import Contrast, search


@given(st.integers(1, 4), st.integers(1, 5), st.integers(1, 12), st.floats(0.1, 10))
def test_whitening_is_the_ridge_inverse_in_either_space(references, outputs, inputs, ridge):
    with seeded(references, outputs, inputs):
        rows, change = torch.randn(references * outputs, inputs), torch.randn(outputs, inputs)
    covariance = rows.T @ rows / (ridge * rows.square().sum() / inputs)
    expected = change @ torch.linalg.inv(torch.eye(inputs) + covariance)
    found = Whitener(rows.view(references, -1), [change.shape], ridge)(change.flatten())
    torch.testing.assert_close(found, expected.flatten(), rtol=1e-2, atol=1e-3)


def test_whitening_keeps_only_what_acts_on_inputs_that_the_references_lack():
    whiten = Whitener(torch.tensor([[5.0, 0, 0, 7]]), [Size([1, 3]), Size([1])], 1e-4)
    assert whiten(torch.tensor([1.0, 2, 3, 4])).tolist() == pytest.approx([0, 2, 3, 0], abs=1e-3)


@given(st.lists(st.integers(0, 9), min_size=1), st.lists(st.integers(0, 9), min_size=1))
def test_a_split_finds_two_groups_of_any_sizes(low, high):
    above, below = split(torch.tensor([*low, *(1000 + each for each in high)]).float())
    assert sorted(below.tolist()) == list(range(len(low)))
    assert len(above) == len(high)


def test_profiles_by_hand():
    sent = [(1, 7, 1.0), (1, 8, 3.0), (2, 7, 10.0), (2, 9, 20.0)]
    profiles = Profiles([Entry(number, node, torch.tensor([size])) for number, node, size in sent])
    assert profiles.of([7, 8, 9])[:, 0].tolist() == pytest.approx([(0.8 + 10) / 1.8, 3, 20])
    deviations = (profiles.deviations @ profiles.changes)[:, 0]
    assert deviations.tolist() == pytest.approx([(-0.8 - 5) / 1.8, 1, 5])


@pytest.mark.parametrize("classes", [10, 100])
def test_the_search_names_the_class_and_the_pixel_at_a_cost_that_ignores_the_classes(classes):
    shown = []

    def model(strength):
        def logits(images):
            shown.append(len(images))
            return strength * images[:, 0, 1, 2, None] * (torch.arange(classes) == classes - 3)

        return logits

    contrast = Contrast(model(1), model(0), torch.full((8, 1, 6, 6), 0.3), groups=10)
    veils = FaintVeils(torch.arange(10), (1, 6, 6))
    best = veils.trigger(int(search(veils, contrast, contrast.examples, 4, 3).argmax()))
    assert (best.target, int(best.pattern.argmax())) == (classes - 3, 8)
    assert sum(shown) == 2 * (8 + 4 * 10 * 3)


@pytest.mark.parametrize("kind", [FaintVeils, BroadVeils])
def test_a_search_resumes_in_its_own_kind(kind):
    veils = kind(torch.tensor([1]), (3, 8, 8))
    for _ in range(4):
        veils.ascend(torch.ones(1, 3, 8, 8), 1.0)
    again = resumed([veils.trigger(0)], torch.device("cpu"))
    assert type(again) is kind
    torch.testing.assert_close(again.trigger(0).pattern, veils.trigger(0).pattern)


def test_calibration_undoes_a_change_of_scale():
    model = nn.Sequential(nn.Conv2d(1, 3, 3, bias=False), nn.BatchNorm2d(3), nn.Flatten())
    classifier, images = Classifier(model, (1, 3, 3)), torch.rand(16, 1, 3, 3)
    classifier.weights["1.running_mean"].copy_(model[0](images).detach().mean((0, 2, 3)))
    before, calibration = classifier.logits(images), Calibration(classifier, images)
    classifier.weights["0.weight"].mul_(5)
    torch.testing.assert_close(
        calibration.apply(classifier).logits(images), before, atol=0.01, rtol=0
    )


def test_trees_by_hand():
    trees = scorer.Trees(
        columns=[[0, 1, 1], [1, 0, 0]],
        cuts=[[0, 0, 5]] * 2,
        leaves=[[1, 2, 3, 4], [10, 20, 30, 40]],
    )
    assert trees.scores(np.array([[0, 0], [0, 1], [1, 1], [6, 6.0]])).tolist() == [11, 32, 33, 44]


def test_what_could_not_be_measured_never_accuses():
    fitted = scorer.shipped()
    unmeasured = dict.fromkeys(fitted.features, float("nan"))
    for two_classes in (0, 1):  # that much is always known
        assert fitted.score(unmeasured | {"two-classes": two_classes}) < fitted.follow


def test_a_lead_scores_lower_with_two_classes():
    fitted = scorer.shipped()
    many, two = (dict.fromkeys(fitted.features, 0.5) | {"two-classes": n} for n in (0, 1))
    assert fitted.score(two) <= fitted.score(many) - fitted.two_class_margin < fitted.score(many)


@pytest.mark.slow
def test_the_shipped_scorer_is_what_the_stored_measurements_give():
    leads, shipped = Leads.load(), scorer.shipped()
    fitted, _ = fit(leads)
    assert fitted.features == shipped.features
    scores = [each.trees.scores(leads.features) for each in (fitted, shipped)]
    assert np.corrcoef(scores)[0, 1] > 0.999
    assert fitted.exclude == pytest.approx(shipped.exclude, abs=0.2)
    assert shipped.follow < shipped.repeat < shipped.suspect <= shipped.exclude
