import copy

import pytest
import torch
from flwr.app import ConfigRecord
from flwr.serverapp.strategy import (
    FedAdam,
    FedAvg,
)
from helpers import Nodes, backdoored_cnn, content, nudged, play_round, run, with_square
from torch import nn

from flwr_sepal import Defended, Sepal, receive_vaccine
from flwr_sepal.flower.arrays import to_record
from flwr_sepal.methods.sepal.docket import Docket
from flwr_sepal.models import cnn
from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.images import Examples
from flwr_sepal.nn.training import Recipe
from flwr_sepal.nn.weights import flatten, parameter_keys, snapshot
from flwr_sepal.repair.repairs import Repairs
from flwr_sepal.triggers.shifts import Shift

SHAPE = (1, 28, 28)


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
    parts = [Repairs(weights, *models, None).retract(size * noise) for size in (0.001, 0.2, 50)]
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
        for number in range(1, 5):
            targets = enumerate([9, 9, 9, None, None])
            replies = {n: local_update(model, weights, shards[n], t) for n, t in targets}
            with monkeypatch.context() as blind:
                if number < 4:
                    blind.setattr(Docket, "hear", lambda *_: None)
                weights = play_round(strategy, weights, replies, number) or weights
        classifier = Classifier(model, SHAPE).load(weights)
        return (classifier.predict(victims) == 9).float().mean(), classifier.accuracy(shards[7])

    success, accuracy = outcome(Sepal())
    left, untouched = outcome(Sepal(retraction=False, unlearning=False))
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


@pytest.mark.parametrize("with_data", [False, True])
def test_unlearning_removes_a_known_trigger_and_little_else(fashion, with_data):
    model, test = backdoored_cnn(fashion.train[:3000], 9), fashion.test.to("cpu")
    models = [Classifier(model, SHAPE) for _ in range(2)]
    before, victims = models[0].accuracy(test), with_square(test.images[test.labels != 9])
    assert (models[0].predict(victims) == 9).float().mean() > 0.9
    repairs = Repairs(
        snapshot(model), *models, fashion.train[-400:].to("cpu") if with_data else None
    )
    assert repairs.unlearn([Shift(with_square(torch.zeros(SHAPE)), 9, 0)]) == 1
    repaired = models[0].load(repairs.weights)
    assert (repaired.predict(victims) == 9).float().mean() < 0.1
    assert repaired.accuracy(test) > before - 0.04


def test_cooperating_nodes_get_convicted_triggers_in_the_scale_of_their_inputs(plain):
    class Normalized(nn.Sequential):
        def forward(self, inputs):
            return super().forward(inputs * 0.5 + 0.5)

    model, weights = copy.deepcopy(plain[0]), snapshot(plain[0])
    options = {"defense": Sepal(vaccinate=True), "mean": 0.5, "std": 0.5, "secret": "s"}
    strategy = Defended(FedAvg(), model=Normalized(*model), input_shape=SHAPE, **options)

    def vaccine():
        sent = strategy.configure_train(9, to_record(weights), ConfigRecord(), Nodes(range(4)))
        return receive_vaccine(next(iter(sent)))

    assert vaccine() is None
    for number in (1, 2, 3):
        targets = enumerate([9, 9, 9, None, None])
        replies = {n: local_update(model, weights, plain[1][n], t) for n, t in targets}
        weights = play_round(strategy, weights, replies, number)
    black = -torch.ones(8, *SHAPE)
    stamped = vaccine()(black)
    assert torch.equal(stamped[2:], black[2:])
    assert stamped[:2, :, :4, :4].mean() > -0.4
    assert stamped.abs().max() == 1


def test_a_whole_run_with_six_attackers_of_eight_and_no_server_data(tmp_path):
    settings = {"clients": 8, "attackers": 6, "attack": "poison", "poison_ratio": 0.2, "target": 7}
    folder = run(
        "fashion-mnist-sample", tmp_path, defense="sepal", rounds=4, clean_size=0, **settings
    )
    last = folder.rounds()[-1]
    assert last["attack_success_rate"] < 10
    assert last["main_accuracy"] > 65
    assert all(verdict["accepted"] == (verdict["role"] == "honest") for verdict in last["verdicts"])
    rejected = [verdict for verdict in last["verdicts"] if not verdict["accepted"]]
    assert {verdict["target"] for verdict in rejected} == {7}
    assert all((tmp_path / v["trigger"]).read_bytes().startswith(b"\x89PNG") for v in rejected)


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
