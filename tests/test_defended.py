"""The contract that every defense keeps, and what no single reply can break."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAdam, FedAvg, FedMedian, FedProx
from helpers import QUICK, Nodes, Vector, aggregate, content, nudged, play_round
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from flwr_sepal import Defended, Defense, FedNova, SetupError
from flwr_sepal.defense import ModelStatus, Repair, Verdict, VerdictKind
from flwr_sepal.flower.arrays import to_record
from flwr_sepal.flower.local import LocalGrid
from flwr_sepal.models import cnn
from flwr_sepal.nn.images import Examples
from flwr_sepal.nn.training import Recipe
from flwr_sepal.nn.weights import snapshot
from strategies import DEFENSES

SHAPE = (1, 8, 8)


def defended(model, name="fedavg", inner=None):
    clean = torch.rand(12, *SHAPE, generator=torch.Generator().manual_seed(0)), torch.arange(12) % 4
    return Defended(
        inner or FedAvg(),
        model=model,
        input_shape=SHAPE,
        defense=DEFENSES.build(name, QUICK.get(name, {})),
        clean_data=clean,
        secret="test",
    )


def assert_sound(weights, origin):
    assert list(weights) == list(origin)
    for key, value in weights.items():
        assert (value.shape, value.dtype) == (origin[key].shape, origin[key].dtype)
        assert value.isfinite().all()
        assert "running_var" not in key or (value >= 0).all()


@pytest.mark.parametrize("name", DEFENSES)
def test_order_and_node_ids_change_nothing_and_the_format_survives(name):
    model = cnn(SHAPE, 4)
    model[1].num_batches_tracked += 7
    origin, replies = snapshot(model), [content(nudged(model), 10 + i) for i in range(5)]
    outcomes = []
    for ids, order in (([1, 2, 3, 4, 5], range(5)), ([90, 7, 55, 2**63, 11], [3, 0, 4, 2, 1])):
        strategy = defended(model, name)
        result = play_round(strategy, origin, {ids[i]: replies[i] for i in order}) or origin
        assert_sound(result, origin)
        outcomes.append((result, [strategy.record.verdicts[node].accepted for node in ids]))
    (first, verdicts), (second, again) = outcomes
    assert verdicts == again
    assert all(torch.equal(first[key], second[key]) for key in origin)
    assert first["1.num_batches_tracked"] >= 7


@pytest.mark.parametrize("name", DEFENSES)
@pytest.mark.parametrize("count", [1, 2, 4])
def test_identical_unchanged_replies_leave_a_sound_model(name, count):
    model = cnn(SHAPE, 4)
    origin = snapshot(model)
    strategy = defended(model, name, FedAvg(min_train_nodes=1, min_available_nodes=1))
    result = play_round(strategy, origin, {node: content(origin) for node in range(count)})
    assert_sound(result or origin, origin)


@pytest.mark.parametrize("name", DEFENSES)
def test_the_largest_admissible_weights_leave_a_sound_model(name):
    model = cnn(SHAPE, 4)
    origin = snapshot(model)
    replies = {node: content(nudged(model)) for node in range(4)}
    replies[9] = content(nudged(model, scale=1e11))
    assert_sound(play_round(defended(model, name), origin, replies) or origin, origin)


def test_switched_off_it_is_fedavg():
    assert aggregate(Defense(), [[1, 0], [5, 4]], examples=[10, 30])[0] == [4, 3]


@pytest.mark.parametrize(
    ("examples", "expected"),
    [((0, 0), None), ((-5, 5), [4]), ((math.nan, 1), [4]), ((math.inf, 1), [4]), ((1e18, 1), [1])],
)
def test_absurd_example_counts(examples, expected):
    assert aggregate(Defense(), [0, 4], examples=examples)[0] == expected


def test_no_claim_wins_a_majority_among_five():
    (result,), _ = aggregate(Defense(), [1, 0, 0, 0, 0], examples=[1e12, 10, 10, 10, 10])
    assert result == pytest.approx(3 / 7)


@pytest.mark.parametrize(
    ("key", "array", "reason"),
    [
        ("1.running_var", Array(-np.ones(16, "f4")), "negative variance"),
        ("1.bias", Array(np.full(16, np.nan, "f4")), "NaN"),
        ("1.bias", Array(np.full(16, 3e38, "f4")), "enormous"),
        ("1.bias", Array(np.zeros(1, "f4")), "float32[1]"),
        ("1.bias", Array(np.zeros(16, "f8")), "float64[16]"),
        ("1.bias", Array(np.zeros(10**6, "f4")), "larger than"),
        ("1.bias", Array("float32", (16,), "numpy.ndarray", b"rubbish"), "cannot be decoded"),
        ("extra", Array(np.zeros(1, "f4")), "'extra'"),
    ],
)
def test_a_malformed_reply_is_dropped_alone_and_named(key, array, reason, caplog):
    model = cnn(SHAPE, 4)
    origin, good, strategy = snapshot(model), nudged(model), defended(model)
    bad = to_record(origin)
    bad[key] = array
    result = play_round(strategy, origin, {7: content(bad), 8: content(good)})
    assert all(torch.equal(result[key], good[key]) for key in good)
    assert reason in strategy.record.verdicts[7].reason
    assert strategy.record.verdicts[7].kind == "malformed"
    assert "rejected node 7" in caplog.text


@given(
    array=arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, max_side=2)).map(
        Array
    )
    | arrays.arrays("f4", 2).map(Array)
    | st.binary().map(lambda data: Array("float32", (2,), "numpy.ndarray", data)),
    metrics=st.dictionaries(
        st.sampled_from(["num-examples", "loss", "odd"]),
        st.floats() | st.integers(-(2**63), 2**64 - 1) | st.lists(st.floats(), max_size=2),
    ),
)
def test_whatever_one_reply_holds_the_round_completes(array, metrics):
    strategy = Defended(FedAvg(), model=Vector(2), input_shape=(1, 2, 2), defense=Defense())
    origin, odd = {"w": torch.zeros(2)}, content(ArrayRecord({"w": array}))
    odd["metrics"] = MetricRecord({"num-examples": 10} | metrics)
    replies = {1: odd, 2: content({"w": torch.ones(2)}, loss=0.5)}
    assert_sound(play_round(strategy, origin, replies), origin)


def test_a_counter_cannot_be_raised_until_honest_replies_are_refused():
    model = cnn(SHAPE, 4)
    model[1].num_batches_tracked += 10**12
    strategy, origin = defended(model), snapshot(model)
    model[1].num_batches_tracked += 40
    play_round(strategy, origin, {1: content(nudged(model)), 2: content(nudged(model))})
    assert not strategy.record.rejected


def test_errors_and_silence_are_recorded():
    strategy = Defended(FedAvg(), model=Vector(1), input_shape=(1, 2, 2), defense=Defense())
    first, _ = strategy.configure_train(
        1, to_record({"w": torch.ones(1)}), ConfigRecord(), Nodes([4, 5])
    )
    arrays, metrics = strategy.aggregate_train(1, [Message(Error(2, "a\nboom"), reply_to=first)])
    assert arrays is None
    assert metrics["sepal-rejected"] == 2
    reasons = sorted(verdict.reason for verdict in strategy.record.verdicts.values())
    assert reasons == ["no reply", "the node reported an error: 'boom'"]
    assert {verdict.kind for verdict in strategy.record.verdicts.values()} == {"absent"}


@pytest.mark.parametrize(
    "inner", [lambda: FedAdam(eta=5.0), FedMedian, lambda: FedProx(proximal_mu=1)]
)
def test_inner_strategies_keep_batchnorm_sound(inner):
    model = cnn(SHAPE, 4)
    origin, lower = snapshot(model), nudged(model) | {"1.running_var": torch.full((16,), 0.01)}
    result = play_round(
        defended(model, inner=inner()), origin, {1: content(lower), 2: content(lower)}
    )
    assert_sound(result, origin)


def test_fednova_by_hand():
    # Per step the changes are 1 and 3, so their mean is 2; the mean number of steps is 3.
    strategy = Defended(FedNova(), model=Vector(1), input_shape=(1, 2, 2), defense=Defense())
    replies = {
        1: content({"w": torch.tensor([2.0])}, **{"local-steps": 2}),
        2: content({"w": torch.tensor([12.0])}, **{"local-steps": 4}),
        3: content({"w": torch.tensor([99.0])}),
    }
    assert play_round(strategy, {"w": torch.zeros(1)}, replies)["w"].item() == pytest.approx(6)
    assert "local-steps" in strategy.record.verdicts[3].reason


def test_effective_steps_by_hand():
    data = Examples(torch.zeros(8, 1, 1, 1), torch.zeros(8))
    assert Recipe(1, 4, 0.1, momentum=0.5).effective_steps(data) == pytest.approx(1.5 + 1)
    assert Recipe(3, 4, 0.1, momentum=0).effective_steps(data) == 6


def test_fedprox_by_hand():
    # Step one moves by the gradient 1; in step two the pull of 0.5 x 1 takes half of it back.
    model, data = Vector(1), Examples(torch.zeros(4, 1, 1, 1), torch.zeros(4))
    Recipe(1, 2, 1.0, momentum=0, proximal_mu=0.5).train(model, data, lambda m, *_: -m.w.sum())
    assert model.w.item() == pytest.approx(1.5)


def test_it_runs_under_flowers_own_loop_and_leaves_the_callers_state_alone():
    app, model = ClientApp(), cnn(SHAPE, 4)
    app.train()(lambda message, _: Message(content(message.content["arrays"]), reply_to=message))
    grid, before, state = LocalGrid(app, 3), snapshot(model), torch.get_rng_state()
    strategy = defended(model, "flsad", FedAvg(fraction_evaluate=0.0))
    result = strategy.start(grid, to_record(before), num_rounds=2)
    assert result.train_metrics_clientapp[2]["sepal-accepted"] == 3
    assert torch.equal(torch.get_rng_state(), state)
    assert all(torch.equal(value, before[key]) for key, value in snapshot(model).items())


def test_a_wrong_input_shape_and_wrong_clean_data_are_named():
    with pytest.raises(SetupError, match=r"fails on images of shape \(3, 8, 8\)"):
        Defended(FedAvg(), model=cnn(SHAPE, 4), input_shape=(3, 8, 8))
    clean = torch.rand(2, 8, 8), torch.tensor([0, 4])
    with pytest.raises(SetupError, match="2 problems"):
        Defended(FedAvg(), model=cnn(SHAPE, 4), input_shape=SHAPE, clean_data=clean)


@pytest.mark.parametrize(("factor", "expected"), [(2.0, [6.0]), (torch.nan, None)])
def test_a_defense_may_purify_in_place(factor, expected):
    class InPlace(Defense):
        def purify(self, round, aggregate):
            aggregate["w"].mul_(factor)
            return super().purify(round, aggregate)

    result, strategy = aggregate(InPlace(), [2, 4])
    assert result == expected
    assert strategy.record.repaired == (expected is not None)


def test_a_verdicts_kind_agrees_with_its_decision():
    assert (Verdict().kind, Verdict(False).kind) == ("accepted", "excluded")
    assert replace(Verdict(kind=VerdictKind.SUSPECTED), accepted=False).kind == "excluded"
    with pytest.raises(ValueError, match="accepted=False"):
        Verdict(kind=VerdictKind.IDLE)


def test_kinds_and_the_models_status_are_stored():
    class Wary(Defense):
        def judge(self, round):
            return [Verdict(kind=VerdictKind.SUSPECTED), Verdict(False)]

        def purify(self, round, aggregate):
            return Repair(aggregate, model=ModelStatus.NONE_FOUND)

    row = aggregate(Wary(), [2, 4])[1].record.to_json(str)
    assert {verdict["kind"] for verdict in row["verdicts"]} == {"suspected", "excluded"}
    assert row["model"] == "none found"
    assert aggregate(Defense(), [2])[1].record.model == "not examined"
