"""The parts of Sepal's cross-examination, on numbers that can be checked by hand."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from flwr_sepal.methods.sepal.charges import Charge, Ground, Reaction
from flwr_sepal.methods.sepal.docket import Docket
from flwr_sepal.methods.sepal.examiner import gains_and_strays
from flwr_sepal.methods.sepal.ledger import Entry, Ledger, Page, contribution
from flwr_sepal.models import cnn
from flwr_sepal.nn.batchnorm import Calibration
from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.engine import Panel
from flwr_sepal.nn.first_layer import quicken
from flwr_sepal.nn.weights import snapshot
from flwr_sepal.triggers.blocks import scan_blocks
from flwr_sepal.triggers.probes import Probes
from flwr_sepal.triggers.shifts import FINE, Shift, search

DIFFUSE = torch.ones(1, 10, 10)
PATCH = nn.functional.pad(torch.ones(1, 2, 2), (0, 8, 0, 8))
RICHNESS = [1.5, -1.5, 1.0, -1.0, 0.5, -0.5, 0.2, -0.2, 0.0, 0.0]


def charge(gains, richness=RICHNESS, pattern=DIFFUSE, stray=0.15, sources=(), target=0):
    """Ten nodes react alike in three rounds. A stray is a share of the gain, plus a little."""
    reactions = {
        (number, node): Reaction(gain, 0.2 + stray * abs(gain), rich)
        for number in (1, 2, 3)
        for node, (gain, rich) in enumerate(zip(gains, richness, strict=True))
    }
    found = Charge(Shift(pattern, target, 0), Ground.UPDATE, list(sources), reactions=reactions)
    found.weigh()
    return found


def test_concentration_by_hand():
    shares = [Shift(pattern, 0, 0).concentration for pattern in (PATCH, DIFFUSE)]
    assert shares == pytest.approx([1, 0.04])


def test_gains_and_strays_by_hand():
    pure, mixed = [4.0, -2, -2], [4.0, -4, 0]
    gains, strays = gains_and_strays(Shift(DIFFUSE, 0, 0), torch.tensor([[pure], [mixed]]))
    assert gains.tolist() == [6, 6]
    assert (strays[1] ** 2 - strays[0] ** 2).item() == pytest.approx(8 / 2)


@pytest.mark.parametrize("attackers", [2, 4, 8])
def test_a_split_that_richness_does_not_explain_convicts_any_number(attackers):
    found = charge([10.0] * attackers + [0.0] * (10 - attackers))
    assert found.suspicion > 0
    assert set(found.guilty()) == set(range(attackers))


def test_an_ordinary_feature_is_no_trigger():
    assert charge([4 + 4 * rich for rich in RICHNESS]).suspicion < 0
    assert charge([10.0] * 4 + [2.0, -3, 1, -2, 2, -1], stray=0.8).suspicion < 0


def test_bystanders_that_all_ignore_a_pattern_make_it_more_suspect():
    quiet, scattered = (charge([10.0] * 4 + [each, -each] * 3) for each in (0.1, 1.4))
    assert quiet.suspicion > scattered.suspicion + 0.3


def test_richness_that_came_with_the_reaction_is_no_excuse():
    gains = [4 + 4 * rich for rich in RICHNESS]
    lasting, sudden = charge(gains), charge(gains)
    for key, reaction in sudden.reactions.items():
        sudden.reactions[key] = reaction._replace(habit=-reaction.richness)
    assert sudden.weigh() > lasting.suspicion + 2


def test_feigned_richness_does_not_excuse_a_patch():
    richness = [2.0] * 4 + [-1.0, -1.5, -1.2, -1.4, -1.3, -1.6]
    assert charge([10.0] * 4 + [0.0] * 6, richness, PATCH).suspicion > 0


def test_one_node_alone_must_show_a_patch():
    gains, poor = [10.0] + [0.0] * 9, [0.0, *RICHNESS[:9]]
    assert charge(gains, poor, sources=[(3, 0)]).suspicion < 0
    assert set(charge(gains, poor, PATCH, sources=[(3, 0)]).guilty()) == {0}


def test_faint_reactions_convict_only_by_repetition():
    found = charge([10.0] * 4 + [0.0] * 6)
    faint = Reaction(0.9 * found.bar, 0.1, 0)
    for number in (4, 5, 6):
        assert 9 not in found.guilty()
        found.reactions[number, 9] = faint
    assert found.guilty()[9] == 6


@given(
    st.lists(st.floats(-1e6, 1e6), min_size=10, max_size=10),
    st.lists(st.floats(-3, 3), min_size=10, max_size=10),
    st.sampled_from([0, None]),
)
def test_any_reactions_give_a_usable_charge(gains, richness, target):
    found = charge(gains, richness, sources=[(3, 0)], target=target)
    assert not math.isnan(found.suspicion)
    assert found.bar > 0
    assert all(gains[node] > 0 for node in found.guilty())


def test_contribution_by_hand():
    sizes = ((2.0, 0.25), (4.0, 0.75), (100.0, 0))
    entries = [
        Entry(0, 1, torch.tensor([size]), torch.zeros(2), share=share) for size, share in sizes
    ]
    assert contribution(entries, torch.zeros(1)).item() == 3.5


@given(st.integers(1, 5), st.integers(0, 5000), st.lists(st.integers(0, 400), min_size=1))
def test_the_ledger_stays_within_its_bounds(rounds, budget, sizes):
    ledger, probes = Ledger(rounds, budget), Probes(*torch.zeros(2, 0))
    for number, size in enumerate(sizes):
        ledger.add(Page(number, {"w": torch.zeros(size)}, probes))
        assert ledger.pages[-1].number == number
        assert len(ledger.pages) <= rounds
        assert len(ledger.pages) == 1 or sum(page.bytes for page in ledger.pages) <= budget


def test_calibration_undoes_a_change_of_scale():
    original = Classifier(cnn((1, 8, 8), 3), (1, 8, 8))
    changed, images = copy.deepcopy(original), torch.rand(50, 1, 8, 8)
    with torch.no_grad():  # make the statistics true to these images
        original.model[1].momentum = 1.0
        original.model[:2].train()(images)
    changed.load(snapshot(original.eval().model)).model[0].weight *= 3
    Calibration(original, images).apply(changed)
    assert torch.allclose(changed.logits(images), original.logits(images), atol=1e-3)


@given(*(st.integers(1, 3) for _ in range(4)), st.integers(0, 2), st.integers(7, 10))
def test_the_quick_gradient_is_the_usual_one(channels, size, stride, dilation, padding, side):
    usual = nn.Conv2d(channels, 4, size, stride, padding, dilation).requires_grad_(False)
    quick, images = copy.deepcopy(usual), torch.rand(2, channels, side, 9, requires_grad=True)
    quicken(quick)
    slopes = [torch.autograd.grad(m(images).sin().sum(), images)[0] for m in (usual, quick)]
    assert type(quick) is not nn.Conv2d
    assert torch.allclose(*slopes, atol=1e-5)


def test_the_block_scan_names_the_model_the_class_and_the_corner():
    def model(strength):
        def logits(images):
            rise = images[..., :10, :10].mean((1, 2, 3)) - images.mean((1, 2, 3))
            return strength * rise[:, None] * (torch.arange(10) == 4)

        return logits

    images = torch.zeros(4, 1, 28, 28)
    models = [model(0), model(0), model(10)]
    index, shift = next(scan_blocks([Panel.of(models)], models.__getitem__, model(0), images))
    assert (index, shift.target) == (2, 4)
    assert shift.pattern[:, :10, :10].mean() > 0.7


def test_the_search_runs_as_many_images_for_100_classes_as_for_10():
    def images_run(classes):
        classifier, shown = Classifier(cnn((3, 8, 8), classes), (3, 8, 8)), []
        probes = Probes.make(classifier)
        classifier.register_forward_pre_hook(lambda _, inputs: shown.append(len(inputs[0])))
        search(classifier, classifier, probes, FINE)
        return sum(shown)

    assert images_run(100) == images_run(10) > images_run(2)


class Replayed:
    """An examiner for charges whose reactions are already filled in."""

    def replay(self, page, charges):
        pass


def docket_of_ten():
    docket, probes = Docket(Ledger(30, 1 << 20), 3), Probes(*torch.zeros(2, 0))
    for number in (1, 2, 3):
        entries = [Entry(node, number, torch.zeros(1), torch.zeros(2)) for node in range(10)]
        docket.ledger.add(Page(number, {}, probes, entries))
    return docket


def test_what_only_the_convicts_fail_to_teach_is_no_second_trigger():
    docket = docket_of_ten()
    docket.hear(Replayed(), [charge([10.0] * 4 + [0.0] * 6)])
    ordinary = charge([0.0] * 4 + [10.0] * 6, pattern=PATCH, target=1)
    second = charge([0.0] * 4 + [10.0] * 2 + [0.0] * 4, pattern=PATCH, target=2)
    assert ordinary.suspicion > 1
    docket.hear(Replayed(), [ordinary, second])
    assert [each.shift.target for each in docket.charges] == [0, 2]
    assert set(docket.probation) == set(range(6))


def test_charges_that_convict_everyone_lose_the_latest():
    docket = docket_of_ten()
    docket.hear(Replayed(), [charge([10.0] * 4 + [0.0] * 6)])
    docket.charges.append(charge([0.0] * 4 + [10.0] * 6, pattern=PATCH, target=1))
    docket.probation |= dict.fromkeys(range(10), 3)
    docket.review(Replayed(), docket.ledger.pages.pop())
    assert set(docket.probation) == set(range(4))


@pytest.mark.parametrize(("rounds", "stands"), [(3, True), (20, False)])
def test_a_faint_case_against_what_was_taught_for_many_rounds_is_refused(rounds, stands):
    docket, probes = Docket(Ledger(30, 1 << 20), 3), Probes(*torch.zeros(2, 0))
    lead = charge([4.0] * 4 + [0.3, -0.3] * 3, stray=0.25)
    lead.ground = Ground.DRIFT
    for number in range(4 - rounds, 4):
        entries = [Entry(n, number, torch.zeros(1), torch.zeros(2), share=0.1) for n in range(10)]
        docket.ledger.add(Page(number, {}, probes, entries))
        lead.reactions |= {(number, node): lead.reactions[3, node] for node in range(10)}
    docket.hear(Replayed(), [lead])
    assert 0 < lead.suspicion < 1.6
    assert bool(docket.charges) == bool(docket.probation) == stands
