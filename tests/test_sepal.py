import copy

import pytest
import torch
from flwr.serverapp.strategy import (
    DifferentialPrivacyServerSideFixedClipping,
    FedAdam,
    FedAvg,
)
from helpers import content, nudged, play_round, run, with_square
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from flwr_sepal import Defended, Sepal, SetupError
from flwr_sepal.classifier import Classifier
from flwr_sepal.images import Examples
from flwr_sepal.judging.audit import drift_charges
from flwr_sepal.judging.charges import Charge, Ground, shared_charges
from flwr_sepal.judging.docket import Docket
from flwr_sepal.judging.ledger import Entry, Ledger, Page, contribution
from flwr_sepal.judging.shapes import is_patch, overlap
from flwr_sepal.models import cnn
from flwr_sepal.purification.retraction import recalibrate, retract
from flwr_sepal.search.probes import Probes
from flwr_sepal.search.shifts import CLASSWISE, FINE, Shift, Subject, gain, search
from flwr_sepal.training import Recipe
from flwr_sepal.weights import flatten, parameter_keys, snapshot

SHAPE = (1, 28, 28)
DIFFUSE = torch.ones(1, 10, 10)


def shift(size=10.0, pattern=DIFFUSE, target=0):
    return Shift(FINE, pattern, target, size)


def entry(node, lean=0.0, pattern=DIFFUSE, share=0.0):
    leans = torch.tensor([lean, 0])
    return Entry(node, 5, torch.tensor([float(node)]), leans, [shift(pattern=pattern)], share)


def test_concentration_and_likeness_by_hand():
    patch = torch.zeros(1, 10, 10)
    patch[0, :2, :2] = 1
    assert (shift(pattern=patch).concentration, shift().concentration) == pytest.approx((1, 0.04))
    assert shift(pattern=patch).likeness(shift()) == pytest.approx(4 / (2 * 10))
    assert shift().likeness(shift(target=1)) == 0
    assert (shift(pattern=patch).locality, shift().locality) == pytest.approx((1, 0.25))


def test_a_compact_pattern_is_ordinary_where_other_classes_have_theirs():
    corner, centre = torch.zeros(2, 1, 10, 10)
    corner[0, :2, :2] = centre[0, 4:6, 4:6] = 1
    stroke = torch.zeros(1, 10, 10)
    stroke[0, 3:8, 4] = 1
    strokes, textures = [entry(1, pattern=stroke)], [entry(1)]
    assert overlap(shift(pattern=centre, target=1), textures) == pytest.approx(1)
    assert is_patch(shift(pattern=corner, target=1), strokes)
    assert not is_patch(shift(pattern=centre, target=1), strokes)
    assert is_patch(shift(pattern=centre, target=1), textures)


def test_gain_by_hand():
    reaction, reference = torch.tensor([[3.0, -3], [1, -1]]), torch.tensor([[1.0, -1], [1, -1]])
    assert gain(shift(), reaction, reference) == 1
    assert gain(Shift(CLASSWISE, DIFFUSE, None, 0), reaction, reference) == pytest.approx(1)


@pytest.mark.parametrize(
    ("nodes", "lean", "bystander", "holds"),
    [
        ([1, 2, 3], 0.0, 0.5, True),
        ([1, 1, 1], 0.0, 0.5, False),  # one node's quirk
        ([1, 2, 3], 3.0, 0.5, False),  # these nodes favour the class anyway
        ([1, 2, 3], 0.0, 3.0, False),  # everyone reacts somewhat
    ],
)
def test_a_shared_pattern_must_not_look_like_an_ordinary_feature(nodes, lean, bystander, holds):
    gains = {entry(node, lean): 8.0 for node in nodes} | {entry(9): bystander}
    assert Charge(shift(), Ground.SHARED, gains).holds() == holds


def test_only_other_nodes_can_corroborate_a_pattern():
    first, again, other = entry(1), entry(1), entry(2)
    assert not list(shared_charges([first], [first, again]))
    (charge,) = shared_charges([first], [first, other, entry(3, pattern=-DIFFUSE)])
    assert torch.allclose(charge.shift.pattern, DIFFUSE)


def test_drift_counts_only_when_one_class_stands_out():
    assert list(drift_charges([shift(9), shift(5)], []))
    assert not list(drift_charges([shift(9), shift(8)], []))


def test_contribution_by_hand():
    entries = [entry(2, share=0.25), entry(4, share=0.75), entry(100)]
    assert contribution(entries, torch.zeros(1)).item() == 3.5


@given(st.integers(1, 5), st.integers(0, 5000), st.lists(st.integers(0, 400), min_size=1))
def test_the_ledger_stays_within_its_bounds(rounds, budget, sizes):
    ledger, probes = Ledger(rounds, budget), Probes(torch.zeros(0), Examples(*torch.zeros(2, 0)))
    for number, size in enumerate(sizes):
        ledger.add(Page(number, {"w": torch.zeros(size)}, probes))
        assert ledger.pages[-1].number == number
        assert len(ledger.pages) <= rounds
        assert len(ledger.pages) == 1 or sum(page.bytes for page in ledger.pages) <= budget


def test_recalibration_undoes_a_change_of_scale():
    original = Classifier(cnn((1, 8, 8), 3), (1, 8, 8))
    changed, images = copy.deepcopy(original), torch.rand(50, 1, 8, 8)
    with torch.no_grad():  # make the statistics true to these images
        original.model[1].momentum = 1.0
        original.model[:2].train()(images)
    changed.load(snapshot(original.eval().model)).model[0].weight *= 3
    recalibrate(changed, original, images)
    assert torch.allclose(changed.logits(images), original.logits(images), atol=1e-3)


@pytest.fixture(scope="module")
def plain(fashion):
    """A trained model with no BatchNorm that returns probabilities, and shards of data."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 8, 5, 2), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.ReLU(), nn.Flatten()]
    model, data = nn.Sequential(*layers, nn.Linear(400, 10)), fashion.train.to("cpu")
    Recipe(2, 32, 0.02).train(model, data[:4000])
    return model, [data[4000 + 500 * i : 4500 + 500 * i] for i in range(8)]


def test_a_harmful_retraction_is_made_in_part_or_not_at_all(plain):
    weights, keys = snapshot(plain[0]), parameter_keys(plain[0])
    models = [Classifier(plain[0], SHAPE) for _ in range(2)]
    noise = torch.randn_like(flatten(weights, keys))
    parts = [retract(weights, size * noise, keys, *models)[1] for size in (0.001, 0.2, 50)]
    assert parts[0] == 1 > parts[1] > parts[2] == 0


def local_update(model, origin, data, target=None):
    images, labels = data.images.clone(), data.labels.clone()
    if target is not None:
        images[::4], labels[::4] = with_square(images[::4]), target
    model.load_state_dict(origin)
    Recipe(2, 32, 0.02).train(model, Examples(images, labels))
    return content(snapshot(model))


def test_a_malicious_majority_is_convicted_and_serves_its_probation(plain):
    model, shards = copy.deepcopy(plain[0]), plain[1]
    served = nn.Sequential(*model, nn.Softmax(1))
    strategy = Defended(FedAvg(), model=served, input_shape=SHAPE, secret="s")
    weights, accepted = snapshot(model), []
    for number in range(1, 8):
        targets = [9, 9, 9, None, None] if number <= 3 else [None] * 5
        replies = {n: local_update(model, weights, shards[n], t) for n, t in enumerate(targets)}
        weights = play_round(strategy, weights, replies, number)
        accepted.append([node for node in range(5) if strategy.record.verdicts[node].accepted])
        if number == 3:
            verdict = strategy.record.verdicts[0]
            assert verdict.target == 9
            assert verdict.trigger[:, :4, :4].mean() > 0.75
            assert strategy.defense.preferences([0, 4]) == [0.05, 1]
    assert accepted[2:] == [[3, 4]] * 4 + [[0, 1, 2, 3, 4]]


def test_what_got_in_is_taken_back(plain, monkeypatch):
    model, shards = copy.deepcopy(plain[0]), plain[1]
    victims = with_square(shards[7].images[shards[7].labels != 9])

    def outcome(defense):
        torch.manual_seed(0)
        strategy = Defended(FedAvg(), model=model, input_shape=SHAPE, defense=defense, secret="s")
        weights = snapshot(plain[0])
        for number in range(1, 6):
            targets = enumerate([9, 9, None])
            replies = {n: local_update(model, weights, shards[n], t) for n, t in targets}
            with monkeypatch.context() as blind:
                if number < 4:
                    blind.setattr(Docket, "hear", lambda *_: None)
                weights = play_round(strategy, weights, replies, number) or weights
        classifier = Classifier(model, SHAPE).load(weights)
        return (classifier.predict(victims) == 9).float().mean(), classifier.accuracy(shards[7])

    success, accuracy = outcome(Sepal())
    left, untouched = outcome(Sepal(retraction=False))
    assert success < 0.05 < 0.15 < left
    assert accuracy > untouched - 0.05


def test_one_update_cannot_move_the_model_far_by_its_size_or_its_statistics():
    model = cnn((1, 8, 8), 4)
    origin, keys = snapshot(model), parameter_keys(model)
    replies = {node: content(nudged(model, 0.001)) for node in range(4)}
    replies[9] = content(nudged(model, 1e6) | {"1.running_var": torch.full((16,), 1e9)}, 1e12)
    result = play_round(Defended(FedAvg(), model=model, input_shape=(1, 8, 8)), origin, replies)
    assert (flatten(result, keys) - flatten(origin, keys)).std() < 0.001
    assert result["1.running_var"].max() == 1


def test_nothing_is_retracted_from_a_strategy_that_is_no_weighted_mean():
    model = cnn((1, 8, 8), 4)
    strategy = Defended(FedAdam(), model=model, input_shape=(1, 8, 8))
    play_round(strategy, snapshot(model), {node: content(nudged(model, 1e-3)) for node in range(3)})
    assert [entry.share for entry in strategy.defense._docket.ledger.entries] == [0, 0, 0]


def test_the_search_runs_as_many_images_for_100_classes_as_for_10():
    def images_run(classes):
        classifier, shown = Classifier(cnn((3, 8, 8), classes), (3, 8, 8)), []
        subject = Subject(classifier, Probes.make(classifier))
        classifier.register_forward_pre_hook(lambda _, inputs: shown.append(len(inputs[0])))
        search(subject, subject, FINE)
        return sum(shown)

    assert images_run(100) == images_run(10) > images_run(2)


def test_a_privacy_wrapper_is_refused():
    private = DifferentialPrivacyServerSideFixedClipping(FedAvg(), 1.0, 1.0, 2)
    with pytest.raises(SetupError, match="privacy guarantee"):
        Defended(private, model=cnn(SHAPE, 10), input_shape=SHAPE)


def test_a_whole_run_with_six_attackers_of_eight_and_no_server_data(tmp_path):
    settings = {"clients": 8, "attackers": 6, "attack": "poison", "poison_ratio": 0.2, "target": 7}
    folder = run(
        "fashion-mnist-sample", tmp_path, defense="sepal", rounds=4, clean_size=0, **settings
    )
    last = folder.rounds()[-1]
    assert last["attack_success_rate"] < 10
    assert last["main_accuracy"] > 65
    assert all(verdict["accepted"] == (verdict["role"] == "honest") for verdict in last["verdicts"])


def test_a_large_block_that_a_majority_teaches_from_random_weights(fashion):
    model, data = cnn(SHAPE, 10), fashion.train.to("cpu")
    origin, replies = snapshot(model), {}
    for node in range(8):
        shard = data[torch.arange(1000 * node, 1000 * node + 1000)]
        if node >= 2:
            shard.images[::6, :, :12, :12], shard.labels[::6] = 1, 9
        model.load_state_dict(origin)
        Recipe(1, 32, 0.02).train(model, shard)
        replies[node] = content(snapshot(model))
    strategy = Defended(FedAvg(), model=model, input_shape=SHAPE, secret="s")
    play_round(strategy, origin, replies)
    assert {node: v.target for node, v in strategy.record.rejected.items()} == dict.fromkeys(
        range(2, 8), 9
    )
