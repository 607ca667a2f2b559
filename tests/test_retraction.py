"""The account of what each node has put into the model, against a server written out in full."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from flwr_sepal.repair.retraction import Account, Step
from flwr_sepal.store.checkpoint import Checkpoint

SIZE, NODES = 64, 3
WEIGHTS = (1.0, 2.0, 5.0)


class Server:
    """Fixed updates and gains, so that a run without some of them is the exact answer."""

    def __init__(self, decay=0.0, adaptive=False, budget=1 << 30, without=lambda node, number: 0):
        self.decay, self.adaptive, self.without = decay, adaptive, without
        self.model, self.momentum, self.number = {"w": torch.zeros(SIZE)}, torch.zeros(SIZE), 0
        self.account = Account(self.model, budget)

    def play(self, rounds=1, settle=True):
        for _ in range(rounds):
            self.number += 1
            draw = torch.Generator().manual_seed(self.number)
            changes = torch.randn(NODES, SIZE, generator=draw)
            gain = 0.5 + torch.rand(SIZE, generator=draw) if self.adaptive else 0.7
            parts = torch.tensor([1.0 - self.without(n, self.number) for n in range(NODES)])
            inflow = (parts * torch.tensor(WEIGHTS) / 8) @ changes
            self.momentum = self.decay * self.momentum + inflow
            self.model = {"w": self.model["w"] + gain * self.momentum}
            offers = zip(range(NODES), changes, WEIGHTS, strict=True)
            self.account.book(self.number, offers, Step(inflow, self.decay, gain))
            if settle:
                self.settle()
        return self

    def settle(self):
        if (owed := self.account.settle()) is not None:
            self.momentum = self.momentum + owed
        assert self.account.bytes <= self.account.budget

    def equals(self, other):
        return torch.allclose(self.model["w"], other.model["w"], atol=2e-2)


KINDS = {"decay": st.sampled_from([0.0, 0.5, 0.9]), "adaptive": st.booleans()}
BUDGETS = st.sampled_from([4 * 4 * SIZE, 8 * 4 * SIZE, 1 << 30])


@given(**KINDS, budget=BUDGETS, part=st.sampled_from([1.0, 0.25]), rounds=st.integers(1, 9))
def test_a_retraction_is_as_if_never_sent_and_can_be_given_back(
    decay, adaptive, budget, part, rounds
):
    def twin(total, part):
        def without(node, number):
            return part * (node == 2 and number <= rounds)

        return Server(decay, adaptive, without=without).play(total)

    server = Server(decay, adaptive, budget).play(rounds - 1).play(settle=False)
    account = server.account
    effect = account.effect(account.lots([2]))
    assert torch.allclose(server.model["w"] - effect, twin(rounds, 1).model["w"], atol=2e-2)
    server.model = account.retract(server.model, account.lots([2]), part)
    server.settle()
    assert server.equals(twin(rounds, part))
    assert server.play(6).equals(twin(rounds + 6, part))
    server.model = account.give_back(server.model, account.lots([2]))
    server.settle()
    assert server.play(3).equals(twin(rounds + 9, 0))


@given(budget=BUDGETS)
def test_what_was_taken_in_place_of_a_retraction_is_given_back(budget):
    server, taken = Server(budget=budget), torch.randn(SIZE)
    account = server.account
    for _ in range(2):
        before = server.play(2).play(settle=False).model["w"]
        server.model = account.retract_as(server.model, account.lots([2]), taken)
        assert torch.allclose(server.model["w"], before - taken, atol=1e-5)
        server.settle()
    server.model = account.give_back(server.play(4).model, account.lots([2]))
    assert server.equals(Server().play(10))
    assert account.give_back(server.model, account.lots([2])) is server.model


def test_updates_from_a_round_on():
    server = Server(0.9).play(6)
    effect = server.account.effect(server.account.lots([0], since=4))
    twin = Server(0.9, without=lambda node, number: node == 0 and number >= 4).play(6)
    assert torch.allclose(server.model["w"] - effect, twin.model["w"], atol=2e-3)


def booked(inflow, changes):
    account = Account({"w": torch.zeros(SIZE)})
    account.book(1, [(node, row, 10.0) for node, row in enumerate(changes)], Step(inflow))
    return {lot.node: lot.share for lot in account.lots()}


def test_shares_are_read_off_the_step():
    changes = torch.randn(4, SIZE) + 3 * torch.randn(SIZE)
    assert booked(changes.mean(0), changes) == dict.fromkeys(range(4), 0.25)
    assert booked(changes[2], changes) == pytest.approx({2: 1}, abs=2e-3)
    mixed = 0.1 * changes[0] + 0.6 * changes[3]
    assert booked(mixed, changes) == pytest.approx({0: 0.1, 3: 0.6}, abs=2e-3)
    assert booked(torch.randn(SIZE), changes) == {}
    assert booked(torch.zeros(SIZE), changes) == {}


def test_a_refused_round_leaves_no_trace():
    server = Server(0.9, True).play(3)
    account = server.account
    before = account.effect(account.lots())
    server.play(settle=False)
    account.retract_as(server.model, account.lots([1]), torch.ones(SIZE))
    account.revert()
    assert account.effect(account.lots()).equal(before)
    assert account.settle() is None
    assert account.give_back(server.model, account.lots()) is server.model


RESNET_18 = 11_689_512
SERVERS = {"FedAvg": (0.0, False), "FedAvgM": (0.9, False), "FedAdam": (0.9, True)}


@pytest.mark.parametrize("server", SERVERS)
def test_200_rounds_of_20_sites_fit_the_room_that_resnet_18_gets(server):
    """Everything scales with the model's size, so 2 GiB shrink in the same proportion."""
    (decay, adaptive), room = SERVERS[server], (2 << 30) * SIZE // RESNET_18
    account, momenta, totals = Account({"w": torch.zeros(SIZE)}, room), 0, 0
    held = []
    for number in range(1, 201):
        changes, gain = torch.randn(20, SIZE), 0.5 + torch.rand(SIZE) if adaptive else 1.0
        momenta = decay * momenta + changes / 20
        totals = totals + gain * momenta
        offers = [(node, row, 1.0) for node, row in enumerate(changes)]
        account.book(number, offers, Step(changes.mean(0), decay, gain))
        account.settle()
        assert account.bytes <= room
        vectors = [
            each.values for lot in account.lots() for each in (lot.flowing, lot.settled) if each
        ]
        new = sum(each.nbytes for each in vectors if id(each) not in set(map(id, held)))
        assert new + 4 * SIZE * (1 + adaptive) <= changes.nbytes  # with the model, and the gain
        held = vectors
    for node, total in enumerate(totals):
        assert (account.effect(account.lots([node])) - total).norm() < 0.005 * total.norm()


def test_with_too_many_nodes_the_longest_silent_are_forgotten():
    account = Account({"w": torch.zeros(SIZE)}, 3 * 2 * SIZE)
    for node in range(12):
        change = torch.randn(SIZE)
        account.book(node + 1, [(node, change, 1.0)], Step(change))
        account.settle()
    assert [lot.node for lot in account.lots()] == [9, 10, 11]


def test_a_server_that_has_lost_its_momentum_owes_none():
    account, change = Account({"w": torch.zeros(SIZE)}), torch.ones(SIZE)
    account.book(1, [(1, change, 1.0)], Step(change, 0.9, afresh=True))
    account.settle()
    account.book(2, [(2, change, 1.0)], Step(change, 0.9, afresh=True))
    assert account.retract({"w": 2 * change}, account.lots([1]))["w"].equal(change)
    assert not account.settle().any()


def test_an_account_carries_on_from_a_checkpoint(tmp_path):
    first, second = (Server(0.9, True, 8 * 4 * SIZE).play(5) for _ in range(2))
    Checkpoint(tmp_path).save(second.account.state())
    second.account = Account(second.model, second.account.budget)
    second.account.restore(Checkpoint(tmp_path).load())
    effects = [each.play(3).account.effect(each.account.lots([1])) for each in (first, second)]
    assert effects[0].equal(effects[1])
