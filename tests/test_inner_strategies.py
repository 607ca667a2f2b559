"""Wrapping changes no inner strategy, of either API, and a repair reaches each exactly once."""

import gc
import json
import math

import numpy as np
import pytest
import torch
from flwr import server as older
from flwr.app import ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.common import ndarrays_to_parameters
from flwr.serverapp import strategy as flower
from helpers import Nodes, Vector, content, play_round
from test_drop_in import ZERO, Client, older_run, screening, vector

from flwr_sepal import Defended, Defense, FedNova, SetupError
from flwr_sepal.defense import Verdict
from flwr_sepal.flower.arrays import to_record, to_weights

SIZE, NODES = 200, 7
START = torch.linspace(1, 2, SIZE)
ADAPTIVE = {"eta": 0.02, "tau": 0.01}
MOMENTS = {"beta_1": 0.7, "beta_2": 0.95}
FIXED, QUANTILE = (0.0, 0.9, NODES), {"initial_clipping_norm": 0.9, "clipped_count_stddev": 0.0}


def initial():
    return {"initial_parameters": ndarrays_to_parameters([START.numpy()])}


def old(kind, **options):
    return lambda: getattr(older.strategy, kind)(**initial(), **options)


def new(kind, **options):
    return lambda: getattr(flower, kind)(**options)


def private(module, kind, *arguments, core, **options):
    return lambda: getattr(module, kind)(core(), *arguments, **options)


class Bulyan(older.strategy.Bulyan):
    """Its last picks are ties, which Flower breaks by the order of arrival."""

    def aggregate_fit(self, server_round, results, failures):
        results = sorted(results, key=lambda pair: pair[0].cid)
        return super().aggregate_fit(server_round, results, failures)


OPTIMIZERS = {
    "FedAvgM": new("FedAvgM", server_learning_rate=0.6, server_momentum=0.9),
    "FedAvgM without momentum": new("FedAvgM", server_learning_rate=1.5),
    "FedAdam": new("FedAdam", **ADAPTIVE, **MOMENTS),
    "FedYogi": new("FedYogi", **ADAPTIVE, **MOMENTS),
    "FedAdagrad": new("FedAdagrad", **ADAPTIVE),
    "older FedAvgM": old("FedAvgM", server_learning_rate=0.6, server_momentum=0.9),
    "older FedAdam": old("FedAdam", **ADAPTIVE, **MOMENTS),
    "older FedYogi": old("FedYogi", **ADAPTIVE, **MOMENTS),
    "older FedAdagrad": old("FedAdagrad", **ADAPTIVE),
}
LINEAR = {
    "FedAvg": new("FedAvg", weighted_by_key="rows"),
    "FedProx": new("FedProx", proximal_mu=0.3),
    "FedNova": FedNova,
    "QFedAvg": new("QFedAvg", client_learning_rate=0.5, q=0.4),
    "Krum": new("Krum", num_malicious_nodes=2),
    "MultiKrum": new("MultiKrum", num_malicious_nodes=1, num_nodes_to_select=3),
    "older FedAvg": old("FedAvg", inplace=False, accept_failures=False),
    "older FedProx": old("FedProx", proximal_mu=0.3),
    "older FaultTolerantFedAvg": old("FaultTolerantFedAvg", min_completion_rate_fit=0.9),
    "older QFedAvg": old("QFedAvg", q_param=0.4, evaluate_fn=lambda *_: (0.7, {})),
    "older Krum": old("Krum", num_malicious_clients=1, num_clients_to_keep=3),
}
ROBUST = {
    "FedMedian": new("FedMedian"),
    "FedTrimmedAvg": new("FedTrimmedAvg", beta=0.3),
    "Bulyan": new("Bulyan", num_malicious_nodes=1),
    "older FedMedian": old("FedMedian"),
    "older FedTrimmedAvg": old("FedTrimmedAvg", beta=0.3),
    "older Bulyan": lambda: Bulyan(**initial(), num_malicious_clients=1, to_keep=0),
}
PRIVATE = {
    f"{age}{side}Side{kind}": private(
        module, f"DifferentialPrivacy{side}Side{kind}Clipping", *arguments, core=core, **options
    )
    for age, module, core in (
        ("", flower, OPTIMIZERS["FedAvgM"]),
        ("older ", older.strategy, OPTIMIZERS["older FedAdam"]),
    )
    for side in ("Server", "Client")
    for kind, arguments, options in (("Fixed", FIXED, {}), ("Adaptive", (0.0, NODES), QUANTILE))
} | {
    f"older {kind}": private(older.strategy, kind, NODES, 0.9, 0.0, core=old("FedAvg"))
    for kind in ("DPFedAvgFixed", "DPFedAvgAdaptive")
}
EVERY = OPTIMIZERS | LINEAR | ROBUST | PRIVATE


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda: 0)  # Flower collects after each record it empties


def change(node, number):
    """The same whatever the model, so that runs differ only by what the server does."""
    shared, own = (torch.Generator().manual_seed(seed) for seed in (number, 100 * number + node))
    return 0.05 * (torch.randn(SIZE, generator=shared) + torch.randn(SIZE, generator=own))


class Sites(Nodes):
    """Nodes 1 to 7 under either API. `send` may replace what one sends, or raise."""

    def __init__(self, send=lambda node, number, weights: weights, equal=False):
        super().__init__(range(1, NODES + 1))
        self.send, self.equal, self.number = send, equal, 0

    def reply(self, node, number, weights):
        count = 10 if self.equal else 10 + node
        metrics = {"rows": 20 - node, "local-steps": 5 + node, "train_loss": 1 + 1 / node}
        metrics |= dict.fromkeys(("norm_bit", "dpfedavg_norm_bit"), node % 2)
        return self.send(node, number, weights + change(node, number)), count, metrics

    def send_and_receive(self, messages, *, timeout=None):
        replies = []
        for message in messages:
            number, node = message.content["config"]["server-round"], message.metadata.dst_node_id
            try:
                received = to_weights(message.content["arrays"])["w"]
                weights, count, metrics = self.reply(node, number, received)
                body = content({"w": weights}, count, **metrics)
            except ZeroDivisionError:
                body = Error(2, "boom")
            replies.append(Message(body, reply_to=message))
        return replies

    def run(self, strategy, rounds=4, start=START):
        if isinstance(strategy, flower.Strategy):
            arrays = strategy.start(self, to_record({"w": start}), rounds).arrays
            return to_weights(arrays)["w"].float() if arrays else start
        clients = [Site(self, node) for node in self.ids]
        return torch.tensor(older_run(strategy, clients, rounds)[0][0]).float()


class Site(Client):
    def __init__(self, sites, node):
        super().__init__(str(node), self.train)
        self.sites, self.node = sites, node

    def train(self, arrays):
        received = torch.tensor(arrays[0]).float()
        weights, self.examples, self.metrics = self.sites.reply(self.node, self.number, received)
        return [weights.numpy()]

    def fit(self, ins, timeout, group_id):
        self.number = group_id
        result = super().fit(ins, timeout, group_id)
        result.metrics = self.metrics
        return result


def wrapped(inner, defense=None, **options):
    defense = defense or Defense()
    return Defended(inner, model=Vector(SIZE), input_shape=(1, 2, 2), defense=defense, **options)


def same(first, second, tolerance=1e-5):
    return torch.allclose(first, second, rtol=0, atol=tolerance)


def spoiling(*nodes, rounds=range(100)):
    return lambda node, number, w: w * math.nan if node in nodes and number in rounds else w


def failing(*nodes):
    return lambda node, number, weights: 1 / 0 if node in nodes else weights


def test_the_table_holds_every_strategy_of_flowers():
    refused = ("FedXgb", "FedAvgAndroid", "Strategy", "Result", "FedOpt")
    for age, module in (("", flower), ("older ", older.strategy)):
        made = {type(make()).__name__ for name, make in EVERY.items() if name.startswith(age)}
        assert {name for name in module.__all__ if not name.startswith(refused)} <= made


@pytest.mark.parametrize("name", EVERY)
def test_wrapped_gives_the_model_that_unwrapped_gives(name):
    sites = Sites(equal=name in PRIVATE)
    plain = sites.run(EVERY[name]())
    assert not same(plain, START, 0.01)
    assert same(sites.run(wrapped(EVERY[name]())), plain)


@pytest.mark.parametrize("name", EVERY)
def test_a_round_in_which_every_reply_is_dropped_does_not_end_the_run(name):
    strategy = wrapped(EVERY[name]())
    model = Sites(spoiling(*range(1, NODES + 1), rounds=[1])).run(strategy, 2)
    assert model.isfinite().all()
    assert not same(model, START, 1e-3)


@pytest.mark.parametrize(
    ("options", "failed", "refuses"),
    [
        ({"accept_failures": False}, [3], True),
        ({"accept_failures": True}, [3], False),
        ({"min_completion_rate_fit": 0.8}, [3], False),
        ({"min_completion_rate_fit": 0.8}, [3, 4], True),
    ],
)
def test_the_older_api_is_told_of_failures(options, failed, refuses):
    make = old("FedAvg" if "accept_failures" in options else "FaultTolerantFedAvg", **options)
    sites = Sites(failing(*failed))
    model = sites.run(wrapped(make()), 1)
    assert same(model, sites.run(make(), 1))
    assert model.equal(START) == refuses


def test_a_dropped_reply_is_no_failure():
    assert not Sites(spoiling(3)).run(wrapped(LINEAR["older FedAvg"]()), 1).equal(START)


def test_a_subclass_sees_the_errors():
    class Strict(flower.FedAvg):
        def aggregate_train(self, server_round, replies):
            failed = any(reply.has_error() for reply in replies)
            return (None, None) if failed else super().aggregate_train(server_round, replies)

    assert Sites(failing(3)).run(wrapped(Strict()), 1).equal(START)


@pytest.mark.parametrize("name", ["Bulyan", "older Bulyan", "older Krum"])
@pytest.mark.parametrize("left", [1, 2, 3, 6])
def test_rejections_do_not_cost_a_strategy_its_quorum(name, left):
    strategy = wrapped(inner := EVERY[name]())
    options = dict(vars(inner)) | {"initial_parameters": None}
    model = Sites(spoiling(*range(left + 1, NODES + 1)), equal=True).run(strategy, 1)
    if name != "older Krum" or left <= 3:
        assert same(model, START + sum(change(node + 1, 1) for node in range(left)) / left)
    assert vars(inner) | {"initial_parameters": None} == options


@pytest.mark.parametrize("name", ["Bulyan", "older Bulyan"])
def test_bulyan_still_refuses_when_too_few_have_replied(name):
    assert Sites(failing(3)).run(wrapped(EVERY[name]()), 1).equal(START)


def test_the_older_api_keeps_a_defenses_fractional_weights():
    class Weighing(Defense):
        def judge(self, round):
            return [Verdict(weight=0.1 * update.node) for update in round.updates]

    models = [Sites().run(wrapped(make("FedAvg")(), Weighing()), 1) for make in (new, old)]
    assert same(*models)


class Saving(flower.FedAvg):
    """Built like the strategy of Flower's advanced-pytorch example."""

    def set_path(self, path):
        self.path = path

    def start(self, grid, initial_arrays, num_rounds=3, timeout=3600):
        result, arrays, self.saved = flower.Result(), initial_arrays, 0
        self.summary()
        for number in range(1, num_rounds + 1):
            messages = self.configure_train(number, arrays, ConfigRecord(), grid)
            arrays, metrics = self.aggregate_train(number, grid.send_and_receive(messages))
            self.path.write_text(json.dumps(dict(metrics)))
            result.arrays, self.saved = arrays, self.saved + 1
        return result


class Extending(Saving):
    def start(self, grid, *arguments):
        self.saved = 2
        result = flower.FedAvg.start(self, grid, *arguments)
        self.path.write_text(json.dumps(dict(result.train_metrics_clientapp[2])))
        return result


@pytest.mark.parametrize("kind", [Saving, Extending])
def test_a_strategys_own_start_runs_defended_with_its_other_methods(kind, tmp_path):
    strategy = wrapped(inner := kind())
    strategy.set_path(tmp_path / "results.json")
    strategy.weighted_by_key = "num-examples"
    strategy.min_train_nodes = 3
    model = Sites(spoiling(3)).run(strategy, 2)
    assert same(model, Sites(failing(3)).run(flower.FedAvg(), 2))
    assert json.loads(inner.path.read_text())["sepal-rejected"] == 1
    assert (strategy.saved, inner.min_train_nodes) == (2, 3)
    assert not any(callable(getattr(kind, name, None)) for name in vars(inner))


def test_a_start_that_goes_around_the_defense_is_refused():
    class Around(flower.FedAvg):
        def start(self, *arguments):
            return flower.FedAvg().start(*arguments)

    with pytest.raises(SetupError, match="without the defense"):
        Sites().run(wrapped(Around()), 1)


@pytest.mark.parametrize("name", ["FedAvg", "older FedAvg"])
def test_a_second_start_counts_on(name):
    numbers = []

    class Counting(Defense):
        def judge(self, round):
            numbers.append(round.number)
            return super().judge(round)

    strategy = wrapped(EVERY[name](), Counting())
    Sites().run(strategy, 3, Sites().run(strategy, 2))
    assert numbers == [row["round"] for row in strategy.guard.journal.rows] == [1, 2, 3, 4, 5]


class AddsChanges(flower.FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        self.base = to_weights(arrays)["w"]
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(self, server_round, replies):
        mean, metrics = super().aggregate_train(server_round, replies)
        return to_record({"w": self.base + self.rate * to_weights(mean)["w"]}), metrics


@pytest.mark.parametrize("rate", [1.0, 0.1, -1.0])
def test_clients_that_send_changes_stop_the_run_with_the_cause(rate):
    strategy = wrapped(AddsChanges())
    strategy.rate = rate
    with pytest.raises(SetupError, match="deltas"):
        Sites(lambda node, number, _: change(node, number)).run(strategy, 1)


def test_nodes_cannot_stop_a_run_by_sending_changes(caplog):
    class Mine(flower.FedAvg):
        def aggregate_train(self, server_round, replies):
            return super().aggregate_train(server_round, replies)

    for inner in (Mine(), flower.FedMedian()):
        Sites(lambda node, number, _: change(node, number)).run(wrapped(inner), 1)
    assert caplog.text.count("No reply resembles the model") == 2


def test_a_defense_that_consults_nodes_is_refused_by_the_older_api():
    class Asking(Defense):
        def purify(self, round, aggregate):
            round.federation.ask("validate", {round.federation.nodes()[0]: {}})

    with pytest.raises(SetupError, match=r"Asking consults nodes.*Message API"):
        Sites().run(wrapped(EVERY["older FedAvg"](), Asking()), 1)


def test_strategies_that_exchange_no_numpy_arrays_are_refused():
    with pytest.raises(SetupError, match="raw bytes"):
        screening(older.strategy.FedAvgAndroid())


NAMES = ["", "arrays", "metrics", "config", "other"]


@pytest.mark.parametrize("value", [2.0, math.nan])
@pytest.mark.parametrize("arrays", NAMES)
def test_whatever_a_majority_names_its_records_the_round_goes_on(arrays, value):
    class ByName(flower.FedAvg):
        def aggregate_train(self, server_round, replies):
            for reply in replies:
                assert "w" in reply.content["arrays"]
                assert reply.content.metric_records["metrics"]["num-examples"] == 10
            return super().aggregate_train(server_round, replies)

    for metrics in set(NAMES) - {arrays}:
        odd = RecordDict({name: ConfigRecord({"a": 1}) for name in set(NAMES) - {arrays, metrics}})
        odd[arrays], odd[metrics] = vector(value)["arrays"], MetricRecord({"num-examples": 10})
        replies = {1: vector(2), 2: odd, 3: odd, 4: odd}
        assert play_round(screening(ByName()), ZERO, replies)["w"].item() == 2
        alone = play_round(screening(flower.FedAvg()), ZERO, {2: odd, 3: odd})
        assert alone is None if math.isnan(value) else np.isclose(alone["w"].item(), 2)
