import math
from statistics import NormalDist

import pytest
import torch
from flwr.serverapp.strategy import FedAvg
from helpers import QUICK, content, nudged, play_round, with_square
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from flwr_sepal import Defended, SetupError, SuDA, SuDAEfficient
from flwr_sepal.methods.suda import masks
from flwr_sepal.methods.suda.anomaly import anomaly_index
from flwr_sepal.methods.suda.carry_over import against_global, against_peers, carry_over, effects
from flwr_sepal.methods.suda.masks import MaskTriggers, adjust_gammas, mask_objective, recover_masks
from flwr_sepal.models import cnn
from flwr_sepal.nn.images import Examples, stamp
from flwr_sepal.nn.weights import snapshot

SHAPE = (1, 8, 8)
BLACK = Examples(torch.zeros(16, *SHAPE), torch.arange(16) % 3)


def test_equation_3_by_hand():
    blended = stamp(torch.tensor([0.2] * 3), torch.tensor([0, 0.5, 1]), torch.tensor([1.0] * 3))
    assert blended.tolist() == pytest.approx([0.2, 0.6, 1.0])


def test_equation_4_by_hand():
    logits, halves = torch.zeros(2, 5, 4), torch.full((2, 1, 2, 3), 0.5)
    value = mask_objective(
        logits, torch.full((2, 5), 0.2), torch.tensor([0, 3]), halves, torch.tensor([0.1, 1.0])
    )
    assert value.tolist() == pytest.approx([math.log(4) + 0.3, math.log(4) + 3])


@pytest.mark.parametrize("count", [2, 6])
def test_a_label_is_searched_on_the_images_of_other_labels(count):
    labels, classes = torch.tensor([0, 0, 0, 0, 1, 2]), torch.arange(3)
    images, shares = masks.other_images(Examples(labels.float(), labels), classes, count)
    assert (shares[images == classes[:, None]] == 0).all()
    assert (shares > 0).sum(1).tolist() == [2, min(count, 5), min(count, 5)]
    assert shares.sum(1).tolist() == pytest.approx([1, 1, 1])


def test_gamma_rises_only_while_the_trigger_works():
    gammas = adjust_gammas(torch.ones(2), torch.tensor([0.99, 0.97]), goal=0.98)
    assert gammas[0] > 1 > gammas[1]


def test_anomaly_index_by_hand():
    # The median is 50, and the deviations 48, 10, 0, 10, 20 have median 10.
    assert anomaly_index([2, 40, 50, 60, 70], 0) == pytest.approx(4.8 * NormalDist().inv_cdf(0.75))
    assert anomaly_index([2, 40, 50, 60, 70], 4) < 0
    assert anomaly_index([1, 9, 9, 9], 0) == math.inf


@pytest.mark.parametrize("sizes", [[7, 7, 7, 7], [1, math.nan, 5, 9]])
def test_equal_or_missing_sizes_decide_nothing(sizes):
    assert math.isnan(anomaly_index(sizes, 0))


@given(st.lists(st.integers(1, 999), min_size=3, max_size=20, unique=True), st.integers(1, 50))
def test_anomaly_index_ignores_the_unit(sizes, unit):
    scaled = [unit * size + 3 for size in sizes]
    assert anomaly_index(scaled, 0) == pytest.approx(anomaly_index(sizes, 0))


def test_an_effect_is_the_rise_of_the_centred_logit():
    white = torch.ones(3, *SHAPE)
    triggers = MaskTriggers(torch.arange(3), white, white, torch.ones(3))
    # The corner raises logit 1 by 16, and so the mean of the three by a third of that.
    found = effects(CornerModel(), triggers, BLACK.images)
    assert found.tolist() == pytest.approx([-16 / 3, 32 / 3, -16 / 3])
    assert carry_over(found, found / 4).nan_to_num(-1).tolist() == [-1, 0.25, -1]


def test_novelty_by_hand():
    shares = torch.tensor([[0.8, 0.8, 0.2], [0.8, 0.8, 0.8], [0.1, 0.1, 0.1]])
    backdoored, honest, scaled = against_global(shares).tolist()
    assert (backdoored, honest) == (pytest.approx([0, 0, 0.75]), [0, 0, 0])
    assert scaled == pytest.approx([0.875] * 3)


def test_two_honest_peers_in_five_expose_a_shared_backdoor():
    shares = torch.tensor([[0.4, 0.4, 0.4]] * 3 + [[0.4, 0.4, 0.0]] * 2)
    assert against_peers(shares).tolist() == [0, 0, 1]
    assert against_peers(torch.zeros(2, 3)).isnan().all()


def template_matcher(surrogate, target=None):
    """A linear model that knows the surrogate classes. One pixel can lead to `target`."""
    data = surrogate.to("cpu")
    centres = torch.stack([data.images[data.labels == c].mean(0) for c in range(10)]).flatten(1)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 11), nn.ReLU(), nn.Linear(11, 10))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
        model[1].weight[:10], model[1].bias[:10] = 3 * centres, 50 - 1.5 * centres.square().sum(1)
        model[3].weight[:, :10] = torch.eye(10)
        if target is not None:
            pixel = data.images.flatten(1).amax(0).argmin()
            model[1].weight[10, pixel], model[3].weight[target, 10] = 1, 100
    return model


def defended_matchers(defense):
    blank = nn.Sequential(nn.Flatten(), nn.Linear(64, 11), nn.ReLU(), nn.Linear(11, 10))
    strategy = Defended(FedAvg(), model=blank, input_shape=SHAPE, defense=defense, secret="s")
    surrogate = defense.surrogate()
    surrogate.images[:, 0, 0, 0] = 0  # leaves the backdoor's pixel dark
    return strategy, lambda target=None: snapshot(template_matcher(surrogate, target))


@pytest.mark.parametrize("kind", [SuDA, SuDAEfficient])
@pytest.mark.parametrize(("test", "target"), [("size", 7), ("size", 9), ("carry-over", 7)])
def test_the_backdoored_model_is_rejected_and_its_target_named(kind, test, target):
    # Early stopping leaves some labels' masks far above their smallest, which blurs the outlier.
    defense = kind(source="noise", surrogate_size=200, steps=60, patience=60, test=test)
    strategy, matcher = defended_matchers(defense)
    result = play_round(strategy, matcher(), {1: content(matcher()), 2: content(matcher(target))})
    honest, attacker = strategy.record.verdicts[1], strategy.record.verdicts[2]
    assert honest.accepted
    assert (attacker.accepted, attacker.target) == (False, target)
    assert attacker.trigger.flatten().argmax() == 0
    assert torch.equal(result["3.weight"], matcher()["3.weight"])


@pytest.mark.parametrize(("test", "accepted"), [("carry-over", True), ("size", False)])
def test_only_the_test_of_sizes_rejects_a_model_that_favours_a_class(test, accepted):
    options = {"source": "noise", "surrogate_size": 200, "steps": 60, "patience": 60}
    strategy, matcher = defended_matchers(SuDA(**options, accuracy_filter=False, test=test))
    skewed = matcher()
    skewed["3.bias"][4] += 6
    play_round(strategy, matcher(), {1: content(matcher()), 2: content(skewed)})
    assert strategy.record.verdicts[2].accepted == accepted


@pytest.mark.parametrize("kind", [SuDA, SuDAEfficient])
def test_the_other_models_stand_in_for_an_untrained_global_one(kind):
    defense = kind(source="noise", surrogate_size=200)
    strategy, matcher = defended_matchers(defense)
    untrained = {key: 1e-3 * torch.randn_like(value) for key, value in matcher().items()}
    replies = {node: content(matcher(7 if node == 3 else None)) for node in (1, 2, 3)}
    play_round(strategy, untrained, replies)
    assert [strategy.record.verdicts[node].target for node in replies] == [None, None, 7]


def test_a_rejected_trigger_stays_the_start_through_a_round_without_attackers():
    defense = SuDA(source="noise", surrogate_size=200, test="carry-over")
    strategy, matcher = defended_matchers(defense)
    for target in (7, None):
        play_round(strategy, matcher(), {1: content(matcher()), 2: content(matcher(target))})
    assert defense._warm.masks[7].flatten().argmax() == 0
    assert defense._warm.sizes[7] < 1


def test_when_everyone_is_rejected_the_model_stays_and_the_log_says_why(caplog):
    strategy, matcher = defended_matchers(SuDA(**QUICK["suda"]))
    constant = {key: torch.zeros_like(value) for key, value in matcher().items()}
    assert play_round(strategy, matcher(), {1: content(constant), 2: content(constant)}) is None
    assert "every update was rejected (2 x low accuracy on the surrogate data)" in caplog.text


def test_a_constant_model_is_never_called_clean():
    strategy, matcher = defended_matchers(SuDA(**QUICK["suda"]))
    constant = {key: torch.zeros_like(value) for key, value in matcher().items()}
    assert play_round(strategy, constant, {1: content(constant), 2: content(constant)}) is None


def test_clients_that_ignore_the_surrogate_data_are_reported_in_round_1(caplog):
    model = cnn(SHAPE, 10)
    strategy = Defended(FedAvg(), model=model, input_shape=SHAPE, defense=SuDA(**QUICK["suda"]))
    play_round(strategy, snapshot(model), {node: content(nudged(model)) for node in (1, 2)})
    assert "do not train on SuDA's surrogate data" in caplog.text


def test_two_classes_are_refused():
    with pytest.raises(SetupError, match="never fire with 2 classes"):
        Defended(FedAvg(), model=cnn(SHAPE, 2), input_shape=SHAPE, defense=SuDA())


class CornerModel:
    """Says class 1 when the corner is white, and counts the images that it is shown."""

    def __init__(self):
        self.shown = []

    def __call__(self, images):
        self.shown.append(len(images))
        corner = images[..., :2, :2].sum((1, 2, 3))
        return torch.stack([torch.full_like(corner, 10), 4 * corner, 0 * corner], 1)


def test_search_batches_labels_stops_early_and_starts_warm():
    model, images = CornerModel(), BLACK
    start = MaskTriggers.fresh(3, SHAPE, torch.device("cpu"))
    cold = recover_masks(model, images, start, steps=150, batch_size=4)
    assert 2.5 < cold.sizes[1] < 4
    assert cold.sizes[2] == 64  # class 2 can never win
    assert model.shown[0] == 12 > model.shown[-1]
    assert (with_square(cold.masks[1] * 0) * cold.masks[1]).sum() > 0.9 * cold.sizes[1]
    warm, restarted = (
        recover_masks(model, images, s, steps=2, batch_size=4) for s in (cold, start)
    )
    assert warm.sizes[1] < 4 < restarted.sizes[1]


def test_many_labels_are_searched_in_bounded_groups(monkeypatch):
    monkeypatch.setattr(masks, "_IMAGES_A_PASS", 8)
    model, start = CornerModel(), MaskTriggers.fresh(3, SHAPE, torch.device("cpu"))
    found = recover_masks(model, BLACK, start, steps=3, batch_size=4)
    assert found.labels.tolist() == [0, 1, 2]
    assert max(model.shown) == 8
