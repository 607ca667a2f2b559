"""The estimate of which nodes reverse their updates."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from flwr_sepal.defense.conduct import Conduct
from flwr_sepal.defense.measures import Ruler
from flwr_sepal.defense.standing import inverted, moments_after, standings

cosines = st.floats(-1, 1)


def seen(sharpening=0.0, skew=0.0, response=None, direction=(0.0, 0.0), evidence=0.0):
    direction = functional.normalize(torch.tensor(direction), dim=0)
    return Conduct(
        direction, torch.zeros(2), 1.0, sharpening, skew, response=response, evidence=evidence
    )


def weights(conducts, earlier=None, two_classes=False):
    found = standings(dict(enumerate(conducts)), [], earlier, two_classes)
    return [round(each.weight, 1) for each in found.values()]


def moments(conducts):
    found = standings(dict(enumerate(conducts)), [], None, False)
    return moments_after(None, [each.moments for each in found.values()])


@given(rows=st.integers(1, 12), seed=st.integers(0, 99))
def test_a_reversal_negates_each_sign(rows, seed):
    layer, change = torch.randn(2, rows, 8, generator=torch.Generator().manual_seed(seed))
    ruler = Ruler({"weight": layer}, ["weight"], 0)
    plain, reverse = (ruler.measure({"weight": layer + sign * change}) for sign in (1, -1))
    assert reverse.sharpening == pytest.approx(-plain.sharpening, abs=1e-5)
    assert reverse.skew == pytest.approx(-plain.skew, abs=1e-5)
    assert rows > 2 or plain.skew == 0


def balances(optimizer, norm=nn.Identity, **options):
    """Of an update, its reversal, and its reversal at ten times the length."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(4, 24, 3), norm(24), nn.ReLU(), nn.Flatten(), nn.Linear(72, 2))
    start = {key: value.detach().clone() for key, value in model.named_parameters()}
    inputs, steps = torch.randn(64, 4, 5), optimizer(model.parameters(), 0.01, **options)
    for _ in range(20):
        steps.zero_grad()
        functional.cross_entropy(model(inputs), (inputs[:, 0, 0] > 0).long()).backward()
        steps.step()
    ruler, end = Ruler(start, list(start), 0), model.state_dict()
    scaled = ({key: start[key].lerp(end[key], scale) for key in start} for scale in (1, -1, -10))
    return [ruler.measure(weights).balance for weights in scaled]


@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm1d])
@pytest.mark.parametrize("options", [{}, {"momentum": 0.9, "weight_decay": 0.005}])
def test_the_balance_tells_sgd_from_its_reversal_with_no_other_node(norm, options):
    assert balances(torch.optim.SGD, norm, **options) == pytest.approx([1, -1, -1], abs=0.2)


def test_the_balance_says_nothing_of_adam():
    assert balances(torch.optim.Adam) == pytest.approx([0, 0, 0], abs=0.05)


def test_a_majority_whose_balance_is_reversed_loses_its_weight():
    conducts = [replace(seen(), balance=each) for each in (-0.9, -0.9, -0.9, 0.9)]
    assert weights(conducts, two_classes=True) == [0, 0, 0, 1]


@given(
    st.lists(
        st.builds(seen, cosines, cosines, st.none() | cosines, st.tuples(cosines, cosines)),
        min_size=1,
        max_size=9,
    ),
    st.booleans(),
)
def test_half_of_the_nodes_always_count_in_full(conducts, two_classes):
    assert 2 * weights(conducts, two_classes=two_classes).count(1) >= len(conducts)


@pytest.mark.parametrize("usual", [0.4, -0.4])
def test_what_training_looks_like_is_learnt_from_the_federation(usual):
    """A new model with norms is sure and wrong, so honest training blunts it."""
    assert weights([seen(usual)] * 7 + [seen(-usual)] * 2) == [1] * 7 + [0] * 2


def test_a_sign_that_varies_among_honest_nodes_accuses_nobody():
    assert weights([seen(s / 10) for s in (-3, -2, -1, 0, 1, 2, 3, 4)]) == [1] * 8


def test_earlier_rounds_outweigh_a_sample_of_mostly_reversers():
    honest, reverser = seen(0.4, 0.3), seen(-0.4, -0.3)
    earlier = moments([honest] * 7 + [reverser] * 3)
    absent = [8] * 7 + [-8] * 3
    found = standings(dict(enumerate([reverser] * 8 + [honest] * 2)), absent, earlier, False)
    assert [each.evidence > 0 for each in found.values()] == [False] * 8 + [True] * 2


def test_camps_that_were_mixed_up_are_noticed():
    def camps(evidence):
        restoring = seen(0.3, response=-0.3, evidence=evidence)
        return moments([restoring] * 6 + [seen(-0.3, response=0.3, evidence=-evidence)] * 4)

    assert inverted(camps(-15))
    assert not inverted(camps(15))


@pytest.mark.parametrize(("sharpening", "doubted"), [(-0.3, True), (0.3, False)])
def test_a_majority_that_climbs_is_doubted_if_it_also_blunts_the_model(sharpening, doubted):
    most, rest = seen(sharpening, response=0.3, evidence=15), seen(-sharpening, response=-0.3)
    assert inverted(moments([most] * 5 + [rest] * 3)) == doubted


@pytest.mark.parametrize("pushed", [0.0, 3.0])
def test_a_node_that_eases_off_after_its_own_long_push_does_not_climb(pushed):
    """The model moved 2 its way. With a push of 3, the other nodes' part of that was -1."""
    along = torch.tensor([1.0, 0.0])
    earlier = Conduct(along, torch.zeros(2), 9.0, pushed=pushed)
    assert earlier.after(Conduct(along, 2 * along, 0.1), True).response == pytest.approx(-1)


@pytest.mark.parametrize(("balance", "kept"), [(0.0, 0.0), (1.0, 1.0)])
def test_a_reversed_balance_is_remembered_until_a_sound_one_follows(balance, kept):
    earlier = replace(seen(0.0), balance=-1.0, evidence=-15.0)
    most = earlier.after(replace(seen(0.0), balance=balance), False)
    assert weights([most] * 3 + [replace(seen(0.0), balance=1.0)]) == [kept] * 3 + [1.0]


@pytest.mark.parametrize(("response", "kept"), [(0.3, 1.0), (None, 0.0)])
def test_a_minority_keeps_its_weight_while_the_believed_side_climbs(response, kept):
    most, rest = seen(response=response, evidence=6), seen(evidence=-6)
    assert weights([most] * 6 + [rest] * 4)[-1] == kept


def test_with_two_classes_a_majority_that_climbs_as_it_sharpens_is_believed():
    honest, reverser = seen(0.5, response=0.3), seen(-0.5, response=-0.3)
    found = standings(dict(enumerate([honest] * 3 + [reverser] * 2)), [], None, True)
    assert [each.evidence > 0 for each in found.values()] == [True] * 3 + [False] * 2
