"""`Defended` around the strategies that people already have, in both of Flower's APIs."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from flwr import server as older
from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import (
    Code,
    EvaluateRes,
    FitRes,
    Status,
    ndarrays_to_parameters,
    parameters_to_ndarrays,
)
from flwr.server.client_proxy import ClientProxy
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import strategy as flower
from helpers import QUICK, Nodes, Vector, content, nudged, play_round
from hypothesis import given
from hypothesis import strategies as st
from test_defended import SHAPE, assert_sound, defended

from flwr_sepal import FLSAD, Defended, Defense, SetupError, SuDA
from flwr_sepal.flower.arrays import to_record
from flwr_sepal.flower.local import LocalGrid
from flwr_sepal.models import cnn, lenet
from flwr_sepal.nn.weights import snapshot

ZERO = {"w": torch.zeros(1)}
PRIVATE = {
    "server-fixed": lambda: flower.DifferentialPrivacyServerSideFixedClipping(
        flower.FedAvg(), 0.0, 100.0, 4
    ),
    "client-fixed": lambda: flower.DifferentialPrivacyClientSideFixedClipping(
        flower.FedAvg(), 0.0, 100.0, 4
    ),
    "server-adaptive": lambda: flower.DifferentialPrivacyServerSideAdaptiveClipping(
        flower.FedAvg(), 0.0, 4, initial_clipping_norm=100.0
    ),
    "client-adaptive": lambda: flower.DifferentialPrivacyClientSideAdaptiveClipping(
        flower.FedAvg(), 0.0, 4, initial_clipping_norm=100.0
    ),
}


def screening(inner, **options):
    return Defended(inner, model=Vector(1), input_shape=(1, 2, 2), defense=Defense(), **options)


def vector(value, examples=10, **metrics):
    return content({"w": torch.tensor([float(value)])}, examples, **metrics)


@pytest.mark.parametrize(
    "inner",
    [
        flower.FedAvg,
        flower.FedAvgM,
        flower.FedAdam,
        flower.FedYogi,
        flower.FedAdagrad,
        flower.FedMedian,
        flower.FedTrimmedAvg,
        flower.Krum,
        flower.MultiKrum,
        flower.Bulyan,
        lambda: flower.FedProx(proximal_mu=0.1),
        lambda: flower.QFedAvg(0.1),
    ],
)
def test_the_default_defense_around_each_of_flowers_strategies(inner):
    model = cnn(SHAPE, 4)
    weights, strategy = snapshot(model), defended(model, "sepal", inner())
    for number in (1, 2):
        model.load_state_dict(weights)
        replies = {node: content(nudged(model, 1e-3), train_loss=0.5) for node in range(5)}
        replies[9] = content(nudged(model, math.nan), train_loss=-1.0)
        result = play_round(strategy, weights, replies, number)
        assert_sound(result, weights)
        assert list(strategy.record.rejected) == [9]
        weights = result


def test_a_subclass_sees_its_own_names_and_every_metric_that_it_reads():
    class Mine(flower.FedAvg):
        def aggregate_train(self, server_round, replies):
            self.seen = [
                (m.content["stats"]["loss"], m.content["note"]["site"], "net" in m.content)
                for m in replies
            ]
            return super().aggregate_train(server_round, replies)

    def reply(value, name="stats", **metrics):
        arrays, note = to_record({"w": torch.tensor([value])}), ConfigRecord({"site": "a"})
        return RecordDict({"net": arrays, name: MetricRecord({"n": 1, **metrics}), "note": note})

    strategy = screening(Mine(weighted_by_key="n", arrayrecord_key="net"))
    replies = {1: reply(1.0, loss=0.25), 2: reply(2.0, loss=0.5), 3: reply(6.0, "odd", loss=[1.0])}
    assert play_round(strategy, ZERO, replies)["w"].item() == pytest.approx(3)
    assert sorted(strategy.strategy.seen) == [(0.25, "a", True)] * 2 + [(0.5, "a", True)]
    assert strategy.record.verdicts[3].evidence == {"metrics-replaced": ["loss"]}


def test_arrays_that_were_made_from_a_list_keep_their_numbers():
    model = cnn(SHAPE, 4)

    def listed(weights):
        return {str(index): value for index, value in enumerate(weights.values())}

    origin = listed(snapshot(model))
    replies = {node: content(listed(nudged(model))) for node in range(3)}
    assert_sound(play_round(defended(model, "sepal"), origin, replies), origin)


@given(
    st.dictionaries(
        st.sampled_from(["num-examples", "accuracy", "odd"]),
        st.floats() | st.integers(-(2**63), 2**64 - 1) | st.lists(st.floats(), max_size=2),
    ),
    st.integers(0, 2),
)
def test_whatever_one_evaluation_holds_the_metrics_are_finite(metrics, records):
    strategy = screening(flower.FedAvg())
    sent = strategy.configure_evaluate(1, to_record(ZERO), ConfigRecord(), Nodes(range(4)))
    good = RecordDict({"metrics": MetricRecord({"num-examples": 10, "accuracy": 0.5})})
    odd = RecordDict({f"odd-{index}": MetricRecord(metrics) for index in range(records)})
    contents = (good, good, odd, Error(2, "boom"))
    replies = [Message(each, reply_to=order) for each, order in zip(contents, sent, strict=True)]
    result = strategy.aggregate_evaluate(1, replies)
    assert "accuracy" in result
    assert all(np.isfinite(value).all() for value in result.values())


def test_a_bad_evaluation_is_recorded_with_its_node():
    strategy = screening(flower.FedAvg())
    play_round(strategy, ZERO, {1: vector(1), 2: vector(1)})
    sent = strategy.configure_evaluate(1, to_record(ZERO), ConfigRecord(), Nodes([1, 2, 3, 4]))
    metrics = {1: (10, 0.5), 2: (10, math.nan), 3: (-1, 0.0)}
    replies = [
        Message(
            RecordDict({"m": MetricRecord({"num-examples": claim[0], "accuracy": claim[1]})}),
            reply_to=order,
        )
        for order in sent
        if (claim := metrics.get(order.metadata.dst_node_id))
    ]
    assert strategy.aggregate_evaluate(1, replies)["accuracy"] == 0.5
    faults = strategy.record.evaluation
    assert ("accuracy" in faults[2], "positive" in faults[3], faults[4]) == (True, True, "no reply")


@pytest.mark.parametrize("name", PRIVATE)
def test_under_privacy_each_sampled_node_counts_once_whatever_it_sends(name):
    strategy = screening(PRIVATE[name]())
    replies = {1: vector(4, 1e9), 2: vector(8, 1), 3: vector(math.nan), 4: vector(0, 0)}
    assert play_round(strategy, ZERO, replies)["w"].item() == pytest.approx((4 + 8) / 4, abs=1e-5)
    assert sorted(strategy.record.rejected) == [3, 4]


@pytest.mark.parametrize("name", PRIVATE)
def test_under_privacy_only_the_noisy_aggregate_is_purified(name):
    class Watched(FLSAD):
        def purify(self, round, aggregate):
            assert not round.updates
            return super().purify(round, aggregate)

    model, clean = cnn(SHAPE, 4), (torch.rand(12, *SHAPE), torch.arange(12) % 4)
    options = {"model": model, "input_shape": SHAPE, "clean_data": clean}
    for judging in (None, SuDA(**QUICK["suda"])):
        with pytest.raises(SetupError, match=r"privacy guarantee.*FLSAD"):
            Defended(PRIVATE[name](), defense=judging, **options)
    strategy = Defended(PRIVATE[name](), defense=Watched(**QUICK["flsad"]), **options)
    play_round(strategy, snapshot(model), {node: content(nudged(model)) for node in range(4)})
    assert "suspects" in strategy.record.repair


def test_a_privacy_wrapper_on_the_outside_is_refused_before_anything_is_sent():
    outer = flower.DifferentialPrivacyServerSideFixedClipping(screening(flower.FedAvg()), 1, 1, 2)
    with pytest.raises(SetupError, match="put Defended on the outside"):
        outer.configure_train(1, to_record(ZERO), ConfigRecord(), Nodes([1, 2]))


def test_every_problem_is_named_at_once():
    with pytest.raises(SetupError) as refusal:
        Defended(flower.FedAvg, model=cnn, input_shape=(28, 28), defense="suda", std=0)
    for remedy in ("FedAvg()", "Net()", "(1, 28, 28)", "SuDA()", "must be positive"):
        assert remedy in str(refusal.value)
    with pytest.raises(SetupError, match="trees"):
        screening(flower.FedXgbBagging())


def test_global_arrays_of_another_model_are_named():
    other = ArrayRecord(cnn(SHAPE, 5).state_dict())
    with pytest.raises(SetupError, match=r"'12.bias' has shape \[5\]"):
        defended(cnn(SHAPE, 4)).configure_train(1, other, ConfigRecord(), Nodes([1, 2]))


def test_the_wait_for_nodes_ends():
    strategy = screening(flower.FedAvg(min_available_nodes=3), node_timeout=0.1)
    with pytest.raises(SetupError, match="more than the 1 connected nodes"):
        strategy.configure_train(1, to_record(ZERO), ConfigRecord(), Nodes([1]))
    with pytest.raises(SetupError, match="more than the 0 connected nodes"):
        older_run(screening(older.strategy.FedAvg(), node_timeout=0.1), [])


class Client(ClientProxy):
    """A node of the older API that changes the arrays that it is sent."""

    get_properties = get_parameters = reconnect = None

    def __init__(self, cid, change, examples=10, loss=0.5):
        super().__init__(cid)
        self.change, self.examples, self.loss = change, examples, loss

    def fit(self, ins, timeout, group_id):
        arrays = self.change(parameters_to_ndarrays(ins.parameters))
        return FitRes(Status(Code.OK, ""), ndarrays_to_parameters(arrays), self.examples, {})

    def evaluate(self, ins, timeout, group_id):
        return EvaluateRes(Status(Code.OK, ""), self.loss, self.examples, {"site": self.cid})


def older_run(strategy, clients, rounds=1):
    manager = older.SimpleClientManager()
    for client in clients:
        manager.register(client)
    server = older.Server(client_manager=manager, strategy=strategy)
    history, _ = server.fit(rounds, timeout=None)
    return parameters_to_ndarrays(server.parameters), history


def test_the_older_api_drops_bad_replies_alone():
    strategy = screening(older.strategy.FedAvg())
    clients = [
        Client("1", lambda arrays: [arrays[0] + 1]),
        Client("abc", lambda arrays: [arrays[0] + 3], loss=1.5),
        Client("3", lambda arrays: [arrays[0] * np.nan], loss=math.inf),
        Client("4", lambda arrays: arrays * 2, examples=0),
        Client("5", lambda arrays: 1 / 0, loss=math.nan),
    ]
    (weights,), history = older_run(strategy, clients, rounds=2)
    assert isinstance(strategy, older.strategy.Strategy)
    assert weights.tolist() == [4]
    assert history.losses_distributed == [(1, 1.0), (2, 1.0)]
    assert history.metrics_distributed_fit["sepal-rejected"] == [(1, 3), (2, 3)]
    assert sorted(strategy.record.evaluation) == [3, 4, 5]


def test_both_apis_give_the_same_model():
    model = cnn(SHAPE, 4)
    sent = [nudged(model) for _ in range(4)]
    new = play_round(defended(model, "sepal"), snapshot(model), dict(enumerate(map(content, sent))))
    clients = [
        Client(str(node), lambda _, w=w: [value.numpy() for value in w.values()])
        for node, w in enumerate(sent)
    ]
    old, _ = older_run(defended(model, "sepal", older.strategy.FedAvg()), clients)
    for value, array in zip(new.values(), old, strict=True):
        assert value.numpy().dtype == array.dtype
        assert np.allclose(value, array, atol=1e-6)


@pytest.mark.slow
def test_flowers_secure_aggregation_gets_purification_alone():
    class Stepper(NumPyClient):
        def fit(self, parameters, config):
            return [array + np.ones_like(array) for array in parameters], 10, {}

    class Grid(LocalGrid):
        run = SimpleNamespace(run_id=1)

    def secure_round(**options):
        inner = older.strategy.FedAvg(fraction_evaluate=0.0, min_fit_clients=3)
        strategy = Defended(inner, model=model, input_shape=shape, **options)
        app = ClientApp(lambda context: Stepper().to_client(), mods=[secaggplus_mod])
        context = older.LegacyContext(Context(1, 1, {}, RecordDict(), {}), strategy=strategy)
        DefaultWorkflow(SecAggPlusWorkflow(3, 2, max_weight=10))(Grid(app, 3), context)
        return strategy.record, context.state.array_records["parameters"].to_numpy_ndarrays()

    model = lenet(shape := (1, 16, 16), 4)
    for options in ({}, {"secure_aggregation": True}):
        with pytest.raises(SetupError, match="hides single updates"):
            secure_round(**options)
    _, arrays = secure_round(defense=Defense(), secure_aggregation=True)
    for array, value in zip(arrays, snapshot(model).values(), strict=True):
        assert array.dtype == np.float32
        assert np.allclose(array, value + 1, atol=1e-4)
    clean, flsad = (torch.rand(12, *shape), torch.arange(12) % 4), FLSAD(**QUICK["flsad"])
    record, _ = secure_round(defense=flsad, clean_data=clean, secure_aggregation=True)
    assert ("suspects" in record.repair, record.verdicts) == (True, {})


def test_the_older_api_cannot_carry_surrogate_data():
    with pytest.raises(SetupError, match="Message API"):
        defended(cnn(SHAPE, 4), "suda", older.strategy.FedAvg())
