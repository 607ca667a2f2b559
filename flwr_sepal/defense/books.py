"""Keep the account, and the server optimizer's own state, in step with the global model."""

import logging
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from flwr_sepal.defense import Evidence, Round, Update
from flwr_sepal.nn.weights import Weights, flatten
from flwr_sepal.repair.retraction import BUDGET, MOST_ROUNDS, Account, Optimizer

_log = logging.getLogger("flwr")
_FEW = 4  # single updates for each node; with none, every sum would be stored anew each round


class Books:
    """`model` is the global model that the account describes, and `budget` the account's bytes.

    `banned` nodes' updates are kept out of it, and `pardoned` ones' are yet to be given back.
    """

    def __init__(self) -> None:
        self.budget, self.optimizer = BUDGET, Optimizer()
        self.account = Account({}, 0)
        self.model: Weights | None = None
        self.banned, self.pardoned = set[int](), set[int]()

    def open(self, model: Weights, keys: Sequence[str], itemized: bool) -> None:
        """Begin a round from the model that goes out. Unless `itemized`, sums are enough."""
        if self.model is not None and self.account.lots():
            if self._describes(model):
                return
            _log.warning(
                "Sepal: training goes on from another model than it left. What is known of the "
                "nodes is kept, but their earlier updates can no longer be retracted"
            )
        self._start(model, keys, itemized)

    def enter(self, round: Round, passed: Sequence[Update], aggregate: Weights) -> None:
        """Book the updates that the inner strategy made `aggregate` of."""
        if not (self.budget and passed):
            return

        def largest() -> Tensor:
            total = sum(update.examples for update in passed)
            parts = (round.change(u.weights).abs_() * (u.examples / total) for u in passed)
            return reduce(torch.maximum, parts)

        changes = ((u.node, round.change(u.weights), u.examples) for u in passed)
        step = self.optimizer.step(round.change(aggregate), largest)
        self.account.book(round.number, changes, step)

    def obey(self, weights: Weights) -> tuple[Evidence, Weights]:
        """Carry out the operator's orders. Returns whose updates were moved, and the new model."""
        account = self.account
        owed = {
            "retracted-by-ban": [lot for lot in account.lots(self.banned) if lot.kept > 0],
            "given-back-by-pardon": [lot for lot in account.lots(self.pardoned) if lot.kept < 1],
        }
        out, back = owed.values()
        nodes = {key: sorted({lot.node for lot in lots}) for key, lots in owed.items() if lots}
        return nodes, account.give_back(account.retract(weights, out), back)

    def close(self, before: Weights, after: Weights) -> None:
        """End a round in which repairs turned the inner strategy's model into `after`."""
        repair = {
            key: value - before[key]
            for key, value in after.items()
            if value.is_floating_point() and value is not before[key]
        }
        self.optimizer.amend(repair, self.account.settle())
        self.pardoned.clear()

    def refuse(self) -> None:
        """End a round whose aggregate is not used."""
        self.account.revert()
        self.optimizer.undo()

    def state(self) -> dict[str, Any]:
        return {"account": self.account.state(), "banned": self.banned, "pardoned": self.pardoned}

    def restore(
        self, model: Weights, keys: Sequence[str], itemized: bool, state: Mapping[str, Any]
    ) -> None:
        self._start(model, keys, itemized)
        self.banned, self.pardoned = (set(state.get(key, ())) for key in ("banned", "pardoned"))
        if "account" in state and self.budget:
            self.account.restore(state["account"])

    def _start(self, model: Weights, keys: Sequence[str], itemized: bool) -> None:
        self.model, like = model, {key: model[key] for key in keys}
        self.account = Account(like, self.budget, MOST_ROUNDS if itemized else _FEW)

    def _describes(self, model: Weights) -> bool:
        """A model holds the booked updates if it lies nearer to ours than to ours without them."""
        assert self.model is not None
        account = self.account
        if all(model[key].equal(self.model[key]) for key in account.keys):
            return True
        gap = flatten(model, account.keys) - flatten(self.model, account.keys)
        return bool(gap.norm() <= account.effect(account.lots()).norm() / 2)
