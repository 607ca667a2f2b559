"""How much the default defense may search."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from flwr_sepal.defense import Update
from flwr_sepal.methods.sepal.budget import Budget, Costs
from flwr_sepal.models import MODELS
from flwr_sepal.nn.classifier import Classifier

CONVOLUTION, DENSE = 2 * 4 * 6 * 6 * 27, 2 * 144 * 10


def sites(*claims):
    return [Update(node, {}, claim) for node, claim in enumerate(claims)]


@pytest.mark.parametrize(
    ("exchanged", "training"),
    [
        (["0.weight", "2.weight"], 2 * CONVOLUTION + 3 * DENSE),
        (["2.weight"], CONVOLUTION + 2 * DENSE),
    ],
)
def test_costs_by_hand(exchanged, training):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(144, 10))
    classifier = Classifier(model, (3, 8, 8)).fix_all_but(exchanged)
    before = torch.get_rng_state()
    costs = Costs(classifier)
    assert (costs.forward, costs.training) == pytest.approx((CONVOLUTION + DENSE, training), abs=1)
    assert torch.get_rng_state().equal(before)


def test_a_small_model_is_never_rationed():
    costs = Costs(Classifier(MODELS["cnn"]((1, 28, 28), 10), (1, 28, 28)))
    assert Budget().grant(costs.allowed(sites(1, 1), 0.18), 40) == (40, True)


def test_small_claims_do_not_stop_the_search_of_a_large_model():
    costs = Costs(Classifier(MODELS["resnet18"]((3, 64, 64), 10), (3, 64, 64)))
    assert costs.allowed(sites(1, 1, 1, 1), 0.18) == costs.allowed(sites(*[256] * 4), 0.18)
    assert costs.allowed(sites(*[256] * 4), 0.18) == pytest.approx(0.18 * 3 * 1024, rel=0.01)


@given(st.integers(1, 9000), st.integers(1, 4), st.integers(1, 40))
def test_a_budget_grants_all_that_it_can_pay_for_and_no_more(passes, wanted, rounds):
    budget = Budget()
    granted = sum(budget.grant(passes, wanted).searches for _ in range(rounds))
    assert granted == min(wanted * rounds, passes * rounds // 1250)
