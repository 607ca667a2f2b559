"""Repairs and retractions hold under every server optimizer, in both APIs."""

import pytest
import torch
from test_inner_strategies import (
    EVERY,
    LINEAR,
    OPTIMIZERS,
    PRIVATE,
    START,
    Sites,
    _quick,  # noqa: F401
    change,
    same,
    spoiling,
    wrapped,
)

from flwr_sepal import Defense
from flwr_sepal.defense import Repair, Verdict

ADAPTIVE = [name for name in OPTIMIZERS if "FedAvgM" not in name]


class Shifting(Defense):
    def purify(self, round, aggregate):
        return Repair({"w": aggregate["w"] - float(round.number == 2)})


class Refusing(Defense):
    def purify(self, round, aggregate):
        return Repair(None if round.number == 2 else aggregate)


class Retracting(Defense):
    """Takes node 3's updates out after round 3."""

    @property
    def retracts(self):
        return True

    def purify(self, round, aggregate):
        lots = round.account.lots([3]) if round.number == 3 else []
        return Repair(round.account.retract(aggregate, lots))


def without_3(rounds):
    return lambda node, number, w: w - change(node, number) * (node == 3 and number <= rounds)


@pytest.mark.parametrize("name", [*OPTIMIZERS, "FedAvg", "older FedAvg"])
def test_a_repair_is_neither_undone_nor_multiplied(name):
    plain = Sites().run(EVERY[name](), 6)
    assert same(Sites().run(wrapped(EVERY[name](), Shifting()), 6), plain - 1, 1e-4)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_refused_aggregate_leaves_no_trace_in_the_optimizer(name):
    skipped = Sites(spoiling(*range(1, 8), rounds=[2])).run(wrapped(EVERY[name]()))
    assert same(Sites().run(wrapped(EVERY[name](), Refusing())), skipped)


@pytest.mark.parametrize("name", [*OPTIMIZERS, "FedAvg", "FedNova", "older FedAvg"])
def test_a_retraction_takes_a_node_out_of_the_model_and_the_momentum(name):
    """Node 3 pushes one way for three rounds. Adaptive steps are not linear, and overshoot."""
    push = 0.1 * torch.randn(len(START), generator=torch.Generator().manual_seed(0)).sign()
    absent = without_3(3)
    pushing = Sites(lambda n, number, w: absent(n, number, w) + push * (n == 3 and number <= 3))
    ideal = Sites(absent).run(EVERY[name](), 9)
    harm = (pushing.run(EVERY[name](), 9) - ideal) @ push
    left = (pushing.run(wrapped(EVERY[name](), Retracting()), 9) - ideal) @ push
    overshoot = 0.85 if "Adagrad" in name else 0.3 if name in ADAPTIVE else 1e-3
    assert -overshoot < left / harm < 1e-3


@pytest.mark.parametrize("name", ["FedAvg", "older FedAvg", "Krum", "older Krum"])
def test_only_what_was_aggregated_is_booked(name):
    booked = []

    class Reading(Retracting):
        def judge(self, round):
            booked.append(round.account.lots())
            return [Verdict(update.node != 2) for update in round.updates]

        def purify(self, round, aggregate):
            booked.append(round.account.lots())
            assert same(round.account.effect(booked[1]), round.change(aggregate), 1e-3)
            return Repair(aggregate)

    Sites().run(wrapped(LINEAR[name](), Reading()), 1)
    assert booked[0] == []
    assert len(booked[1]) == {"Krum": 1, "older Krum": 3}.get(name, 6)
    assert 2 not in [lot.node for lot in booked[1]]


def test_nothing_is_booked_under_differential_privacy_or_without_an_aggregate():
    private, stalled = wrapped(PRIVATE["ServerSideFixed"]()), wrapped(EVERY["Bulyan"]())
    Sites(equal=True).run(private, 1)
    Sites(lambda node, number, weights: weights if node > 1 else 1 / 0).run(stalled, 1)
    assert private.guard.books.account.lots() == stalled.guard.books.account.lots() == []


def test_a_start_from_another_model_empties_the_account(caplog):
    strategy = wrapped(EVERY["FedAvg"](), Retracting())
    Sites().run(strategy, 1, Sites().run(strategy, 1).half().float())
    assert {lot.last for lot in strategy.guard.books.account.lots()} == {1, 2}
    assert "another model" not in caplog.text
    Sites().run(strategy, 1)
    assert {lot.last for lot in strategy.guard.books.account.lots()} == {3}
    assert "another model" in caplog.text
