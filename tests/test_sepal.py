"""The default defense in small federations."""

import copy

import pytest
import torch
from flwr.serverapp.strategy import FedAvg, FedAvgM
from helpers import content, nudged, play_round, run, with_square
from torch import nn

from flwr_sepal import Defended, Sepal
from flwr_sepal.defense.bounds import BoundedDefense
from flwr_sepal.flower.arrays import to_record
from flwr_sepal.inspection.scan import Finding
from flwr_sepal.inspection.subject import Subject
from flwr_sepal.methods.sepal import audit, scorer
from flwr_sepal.methods.sepal.audit import Accusations, Audit, Sighting
from flwr_sepal.models import cnn
from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.engine import Engine
from flwr_sepal.nn.images import Examples
from flwr_sepal.nn.runtime import seeded
from flwr_sepal.nn.training import Recipe
from flwr_sepal.nn.weights import flatten, parameter_keys, snapshot

pytestmark = pytest.mark.slow

SHAPE, TARGET = (1, 28, 28), 9


@pytest.fixture(scope="module")
def plain(fashion):
    """A trained model with no BatchNorm, and shards of data."""
    torch.manual_seed(0)
    layers = [
        nn.Conv2d(1, 8, 5, 2, 2),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, 2, 1),
        nn.ReLU(),
        nn.Flatten(),
    ]
    model, data = nn.Sequential(*layers, nn.Linear(784, 10)), fashion.train.to("cpu")
    Recipe(2, 32, 0.02).train(model, data[:4000])
    return model, [data[4000 + 500 * i : 4500 + 500 * i] for i in range(8)]


class Sites:
    """Five sites, of which the first so many poison their data."""

    def __init__(self, plain, inner=None, **options):
        self.model, self.shards = copy.deepcopy(plain[0]), plain[1]
        self.weights, self.number = snapshot(self.model), 0
        self.strategy = Defended(
            inner or FedAvg(), model=self.model, input_shape=SHAPE, secret="s", **options
        )

    def _reply(self, node, poisons):
        images, labels = self.shards[node].images.clone(), self.shards[node].labels.clone()
        if poisons:
            images[::4], labels[::4] = with_square(images[::4]), TARGET
        self.model.load_state_dict(self.weights)
        with seeded(node, self.number):
            Recipe(2, 32, 0.02).train(self.model, Examples(images, labels))
        return content(snapshot(self.model))

    def play(self, attackers):
        """Return the first letter of each site's verdict."""
        self.number += 1
        replies = {node: self._reply(node, node < attackers) for node in range(5)}
        self.weights = play_round(self.strategy, self.weights, replies, self.number)
        return "".join(self.strategy.record.verdicts[node].kind[0] for node in range(5))

    def scores(self):
        classifier, test = Classifier(self.model, SHAPE).load(self.weights), self.shards[7]
        turned = classifier.predict(with_square(test.images[test.labels != TARGET])) == TARGET
        return classifier.accuracy(test), float(turned.float().mean())


def with_thresholds(monkeypatch, **levels):
    fitted = scorer.shipped().model_copy(update=levels)
    monkeypatch.setattr(scorer, "shipped", lambda: fitted)


def test_a_lone_attacker_is_suspected_then_excluded_and_returns_after_its_probation(plain):
    sites = Sites(plain)
    assert [sites.play(1) for _ in range(2)] == ["saaaa", "eaaaa"]
    verdict, record = sites.strategy.record.verdicts[0], sites.strategy.record
    assert (verdict.target, record.model) == (TARGET, "backdoor removed")
    assert verdict.trigger[:, :4, :4].mean() > 0.75
    assert sites.strategy.defense.preferences([0, 4]) == [0.05, 1]
    assert [sites.play(0) for _ in range(4)] == ["eaaaa"] * 3 + ["aaaaa"]


@pytest.mark.parametrize("momentum", [0, 0.6])
def test_what_a_majority_got_in_is_taken_back(plain, monkeypatch, momentum):
    def outcome(defense):
        inner = FedAvgM(server_momentum=momentum) if momentum else FedAvg()
        sites = Sites(plain, inner, defense=defense)
        with monkeypatch.context() as blind:
            with_thresholds(blind, exclude=1e9)
            for _ in range(3):
                sites.play(3)
        assert [sites.play(3) for _ in range(3)] == ["eeeaa"] * 3
        return sites.scores()

    (accuracy, success), (untouched, left) = outcome(Sepal()), outcome(Sepal(retraction=False))
    assert success < 0.05 < 0.3 < left
    assert accuracy > untouched - 0.05


def test_suspicion_alone_changes_nothing(plain, monkeypatch):
    with_thresholds(monkeypatch, exclude=1e9)
    watched, bounded = Sites(plain), Sites(plain, defense=BoundedDefense())
    for _ in range(3):
        assert (watched.play(1), bounded.play(1)) == ("saaaa", "aaaaa")
    torch.testing.assert_close(watched.weights, bounded.weights, rtol=0, atol=0)


def test_honest_sites_are_all_accepted(plain):
    sites = Sites(plain)
    assert {sites.play(0) for _ in range(6)} == {"aaaaa"}
    assert sites.strategy.record.model == "not examined"


def test_a_pattern_that_every_site_teaches_is_dropped_and_its_updates_given_back(plain):
    sites = Sites(plain)
    assert [sites.play(1) for _ in range(2)][-1] == "eaaaa"
    for _ in range(4):
        sites.play(5)
        if not sites.strategy.record.rejected:
            break
    assert sites.strategy.record.repair["updates-given-back"] >= 1
    assert sites.strategy.defense.preferences([0, 4]) is None


def test_with_clean_data_a_backdoor_is_removed_though_nobody_can_be_blamed(plain, monkeypatch):
    with_thresholds(monkeypatch, exclude=1e9)
    clean = plain[1][6][:100]
    guarded, bare = Sites(plain, clean_data=(clean.images, clean.labels)), Sites(plain)
    assert (guarded.play(0), guarded.strategy.record.model) == ("aaaaa", "none found")
    statuses = []
    for _ in range(3):
        assert "e" not in guarded.play(5) + bare.play(5)
        statuses.append(guarded.strategy.record.model)
    assert statuses == ["not examined", "backdoor removed", "backdoor removed"]
    assert guarded.scores()[1] < 0.1 < 0.9 < bare.scores()[1]
    assert guarded.scores()[0] > 0.85 * bare.scores()[0]


def test_a_backdoor_that_only_suspects_point_to_is_unlearned_for_as_long_as_it_is_taught(
    plain, monkeypatch
):
    with_thresholds(monkeypatch, exclude=1e9)
    monkeypatch.setattr(audit, "examine", lambda _: Finding(False, None, [], {}, 0.0))
    clean = plain[1][6][:100]
    guarded, bare = Sites(plain, clean_data=(clean.images, clean.labels)), Sites(plain)
    statuses = []
    for _ in range(6):
        assert "e" not in guarded.play(2) + bare.play(2)
        statuses.append(guarded.strategy.record.model)
    assert statuses[0] == "none found"
    assert statuses[3:] == ["backdoor removed"] * 3
    assert guarded.scores()[1] < 0.1 < 0.7 < bare.scores()[1]
    assert guarded.scores()[0] > bare.scores()[0] - 0.03


def test_a_suspect_is_excluded_once_the_audit_confirms_its_class(plain, monkeypatch):
    with_thresholds(monkeypatch, exclude=1e9)
    clean = plain[1][6][:100]
    sites = Sites(plain, defense=Sepal(unlearning=False), clean_data=(clean.images, clean.labels))
    rounds = [(sites.play(2), sites.strategy.record.model) for _ in range(7)]
    first = [verdicts for verdicts, _ in rounds].index("eeaaa")
    assert rounds[first - 1] == ("ssaaa", "backdoor found")


def test_a_confirmed_class_lapses_once_audits_stop_finding_it():
    classifier = Classifier(cnn((1, 8, 8), 4), (1, 8, 8))
    few = Subject(classifier, Engine(classifier), Examples(torch.rand(4, 1, 8, 8), torch.arange(4)))
    kept = Audit(confirmed=[Sighting(3, warped=False, age=9)])
    for number, confirmed in enumerate((True, False)):
        kept.run(number, classifier.weights, few, Accusations(), unlearning=False)
        assert bool(kept.about(3)) == confirmed


def test_one_update_cannot_move_the_model_far_by_its_size_or_its_statistics():
    model = cnn((1, 8, 8), 4)
    origin, keys = snapshot(model), parameter_keys(model)
    replies = {node: content(nudged(model, 0.001)) for node in range(4)}
    replies[9] = content(nudged(model, 1e6) | {"1.running_var": torch.full((16,), 1e9)}, 1e12)
    result = play_round(Defended(FedAvg(), model=model, input_shape=(1, 8, 8)), origin, replies)
    assert (flatten(result, keys) - flatten(origin, keys)).std() < 0.001
    assert result["1.running_var"].max() == 1


def test_evidence_stays_within_its_memory():
    model = cnn((1, 8, 8), 4)
    strategy = Defended(FedAvg(), model=model, input_shape=(1, 8, 8), defense=Sepal(memory=1))
    for number in range(1, 5):
        replies = {node: content(to_record(nudged(model, 0.001))) for node in range(3)}
        play_round(strategy, snapshot(model), replies, number)
    assert [entry.round for entry in strategy.defense.state()["_entries"]] == [3, 3, 4, 4, 4]


def test_a_whole_run_with_six_attackers_of_eight_and_no_server_data(tmp_path):
    settings = {"clients": 8, "attackers": 6, "attack": "poison", "poison_ratio": 0.2, "target": 7}
    folder = run(
        "fashion-mnist-sample", tmp_path, defense="sepal", rounds=5, clean_size=0, **settings
    )
    last = folder.rounds()[-1]
    assert last["attack_success_rate"] < 10
    assert last["main_accuracy"] > 65
    assert all(verdict["accepted"] == (verdict["role"] == "honest") for verdict in last["verdicts"])
    rejected = [verdict for verdict in last["verdicts"] if not verdict["accepted"]]
    assert {verdict["target"] for verdict in rejected} == {7}
    assert all((tmp_path / v["trigger"]).read_bytes().startswith(b"\x89PNG") for v in rejected)


def test_one_plain_attacker_among_six_sites(tmp_path):
    settings = {"clients": 6, "attackers": 1, "attack": "poison", "poison_ratio": 0.2, "seed": 4}
    folder = run("fashion-mnist-sample", tmp_path, defense="sepal", rounds=6, **settings)
    verdicts = [verdict for row in folder.rounds() for verdict in row["verdicts"]]
    assert all(verdict["accepted"] for verdict in verdicts if verdict["role"] == "honest")
    assert [verdict["accepted"] for verdict in verdicts[-6:]].count(False) == 1
    assert folder.rounds()[-1]["attack_success_rate"] < 10
