"""The account of what each node has put into the global model, and the means to take it out.

A server moves the model by ``gain * momentum``, where ``momentum = decay * momentum + inflow`` and
the inflow is a weighted sum of the round's updates. FedAvg has gain 1 and decay 0. That is linear
in the updates, so each one's part in the model and in the momentum is found by replaying the steps
on it alone. The account leaves alone what is not: how an update moved later updates, and an
optimizer's second moments.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from flwr_sepal.nn.weights import Weights, flatten, unflatten

BUDGET = 2048 << 20
"""Bytes that an account may take, unless told otherwise."""
MOST_ROUNDS = 100
"""Single updates held for each node. More would only slow the checkpoints of small models."""

_FOLDED = 8  # updates merged at a time, so that few sums are written again in any one round
_EXACT, _LOOSE = 5e-3, 0.5  # what a weighted sum leaves unexplained, as a share of the inflow
_SLICE = 1 << 16


@dataclass(frozen=True)
class Step:
    """How one round moved the model. Vectors are laid out as the account's `keys`."""

    inflow: Tensor
    decay: float = 0.0
    gain: Tensor | float = 1.0
    afresh: bool = False
    """Whether the server had no momentum before, as in its first round."""


class Optimizer:
    """How a server turns a round's updates into a step. This one keeps nothing between rounds."""

    def step(self, moved: Tensor, largest: Callable[[], Tensor]) -> Step:
        """Explain how the parameters `moved`. `largest` gives each one's top weighted change."""
        return Step(moved)

    def amend(self, repair: Weights, momentum: Tensor | None) -> None:
        """Add a repair to the server's own copy of the model, and `momentum` to its momentum."""

    def undo(self) -> None:
        """Forget the latest step."""


class _Packed(NamedTuple):
    """A vector in 16 bits."""

    values: Tensor
    scale: float

    @classmethod
    def of(cls, vector: Tensor) -> Self:
        scale = float(vector.abs().max()) or 1.0
        return cls((vector / scale).half(), scale)

    def add_to(self, total: Tensor, times: float) -> None:
        total.add_(self.values, alpha=times * self.scale)


@dataclass(eq=False)
class Lot:
    """One update, or the running sum of a node's older ones. It is valid for one round."""

    node: int
    first: int
    last: int
    """The rounds that it spans."""
    share: float
    """The update's weight in its round's aggregate, or the sum of those weights."""
    kept: float = 1.0
    """The part that has not been retracted."""
    step: int = 0
    flowing: _Packed | None = None
    """What an update added to the momentum in that `step`, or what a sum had in it afterwards."""
    settled: _Packed | None = None
    """What a sum had added to the model by then."""

    @property
    def is_sum(self) -> bool:
        return self.settled is not None

    @property
    def bytes(self) -> int:
        return sum(each.values.nbytes for each in (self.flowing, self.settled) if each)


class Account:
    """A defense uses `lots`, `effect`, `retract`, `retract_as` and `give_back`; the round the rest.

    Parameters
    ----------
    like : dict of tensors
        The parameters that the account covers, in the order of its vectors.
    budget : int
        Bytes that it may hold between rounds. The oldest updates are folded into a running sum for
        each node. If even the sums are too many, those of the longest silent nodes are forgotten.
    rounds : int
        How many updates of each node, on average, it may hold one by one.
    """

    def __init__(self, like: Weights, budget: int = BUDGET, rounds: int = MOST_ROUNDS) -> None:
        self.keys, self.budget, self._rounds = list(like), budget, rounds
        self._size = sum(value.numel() for value in like.values())
        self._lots: list[Lot] = []
        self._steps: dict[int, tuple[float, Tensor | float]] = {}  # decay and gain, by number
        self._beyond: dict[int, _Packed] = {}  # what was taken beyond a node's retracted lots
        self._decay = 0.0
        self._mark()

    @property
    def bytes(self) -> int:
        beyond = sum(each.values.nbytes for each in self._beyond.values())
        return self._gain_bytes + beyond + sum(lot.bytes for lot in self._lots)

    def lots(self, nodes: Collection[int] | None = None, since: int = 0) -> list[Lot]:
        """List the nodes' lots from a round on, oldest first, retracted ones included.

        A running sum cannot be split, so one that reaches round `since` is listed whole.
        """
        lots = (lot for lot in self._lots if nodes is None or lot.node in nodes)
        return sorted((lot for lot in lots if lot.last >= since), key=lambda lot: lot.last)

    def effect(self, lots: Iterable[Lot]) -> Tensor:
        """Return what the lots add to the parameters now, as one vector."""
        return self._replay({lot: lot.kept for lot in lots})[0]

    def retract(self, weights: Weights, lots: Iterable[Lot], part: float = 1.0) -> Weights:
        """Return `weights` less `part` of the lots' `effect`. As much leaves the momentum."""
        if not 0 <= part <= 1:
            raise ValueError(f"part={part} must be between 0 and 1")
        return self._keep(weights, {lot: lot.kept * (1 - part) for lot in lots})

    def retract_as(self, weights: Weights, lots: Sequence[Lot], taken: Tensor) -> Weights:
        """Retract one node's lots, but subtract `taken` from `weights` in place of their effect."""
        (node,) = {lot.node for lot in lots}
        beyond = taken - self.effect(lots)
        weights = self._add(self.retract(weights, lots), -beyond)
        if node in self._beyond:
            self._beyond[node].add_to(beyond, 1)
        self._beyond[node] = _Packed.of(beyond)
        return weights

    def give_back(self, weights: Weights, lots: Iterable[Lot]) -> Weights:
        """Return `weights` with the lots as they would stand had they never been retracted.

        Whatever `retract_as` took beyond their nodes' lots comes back whole.
        """
        whole = dict.fromkeys(lots, 1.0)
        weights = self._keep(weights, whole)
        for node in sorted({lot.node for lot in whole} & self._beyond.keys()):
            beyond = self._beyond.pop(node)
            weights = self._add(weights, beyond.values.float() * beyond.scale)
        return weights

    def book(self, number: int, changes: Iterable[tuple[int, Tensor, float]], step: Step) -> None:
        """Follow one step of the model, and enter the updates that it was made of.

        `changes` holds each node, its change to the parameters, and the weight that it was
        offered with. The real shares are read off the step, since a strategy may select or
        reweigh. A step that is far from every weighted sum of the changes enters none of them.
        """
        now, self._decay = self._now + 1, step.decay
        self._steps[now] = (0.0 if step.afresh else step.decay, step.gain)
        offers = [(node, _Packed.of(change), weight) for node, change, weight in changes]
        shares = _shares([each[1] for each in offers], [each[2] for each in offers], step.inflow)
        for (node, change, _), share in zip(offers, shares, strict=True):
            if share > 0:
                flowing = change._replace(scale=share * change.scale)
                self._lots.append(Lot(node, number, number, share, 1.0, now, flowing))

    def settle(self) -> Tensor | None:
        """End a round whose model was kept. Returns what must be added to the momentum."""
        moved = {lot: lot.kept - self._marked.get(lot, 1.0) for lot in self._lots}
        owed = self._replay(moved)[1] if self._decay and any(moved.values()) else None
        moved.clear()  # so that each old sum is freed as its successor is made
        self._marked.clear()
        self._fold()
        self._mark()
        return owed

    def revert(self) -> None:
        """End a round whose model was refused: undo its entries and retractions."""
        self._lots, self._steps = list(self._marked), dict(self._marked_steps)
        self.undo_retractions()

    def undo_retractions(self) -> None:
        """Take back what was retracted or given back in this round."""
        for lot in self._lots:
            lot.kept = self._marked.get(lot, 1.0)
        self._beyond = dict(self._marked_beyond)

    def state(self) -> dict[str, Any]:
        """Return what a checkpoint keeps, between rounds. No tensor is ever written to."""
        lots = list(map(replace, self._lots))
        return {"lots": lots, "steps": dict(self._steps), "beyond": dict(self._beyond)}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Take back a `state` whose dataclasses have become dicts."""
        self._lots, self._steps = [Lot(**fields) for fields in state["lots"]], dict(state["steps"])
        self._beyond = {node: _Packed(*each) for node, each in state["beyond"].items()}
        for lot in self._lots:
            lot.flowing = lot.flowing and _Packed(*lot.flowing)
            lot.settled = lot.settled and _Packed(*lot.settled)
        self._mark()

    @property
    def _now(self) -> int:
        return max(self._steps, default=0)

    @property
    def _gain_bytes(self) -> int:
        return sum(gain.nbytes for _, gain in self._steps.values() if isinstance(gain, Tensor))

    def _mark(self) -> None:
        self._marked = {lot: lot.kept for lot in self._lots}
        self._marked_steps, self._marked_beyond = dict(self._steps), dict(self._beyond)

    def _replay(self, parts: Mapping[Lot, float]) -> tuple[Tensor, Tensor]:
        """Return what these parts of lots add to the model now, and to the momentum."""
        model, momentum = torch.zeros(self._size), torch.zeros(self._size)
        entering = defaultdict[tuple[int, bool], list[tuple[_Packed, float]]](list)
        for lot, part in parts.items():
            if part and lot.settled:
                lot.settled.add_to(model, part)
            if part and lot.flowing:
                entering[lot.step, lot.is_sum].append((lot.flowing, part))
        moving = False
        for number, (decay, gain) in self._steps.items():
            if moving:
                momentum.mul_(decay)
            for update, part in entering[number, False]:
                update.add_to(momentum, part)
            if moving := bool((moving and decay) or entering[number, False]):
                model += gain * momentum
            for rest, part in entering[number, True]:
                rest.add_to(momentum, part)
                moving = True
        return model, momentum

    def _keep(self, weights: Weights, kept: Mapping[Lot, float]) -> Weights:
        if not kept.keys() <= set(self._lots):
            raise ValueError("a lot is valid for one round; ask the account for its lots again")
        moved = {lot: part - lot.kept for lot, part in kept.items()}
        if not any(moved.values()):
            return weights
        for lot, part in kept.items():
            lot.kept = part
        return self._add(weights, self._replay(moved)[0])

    def _add(self, weights: Weights, vector: Tensor) -> Weights:
        return unflatten(flatten(weights, self.keys) + vector, weights, self.keys)

    def _fold(self) -> None:
        """Bring the account within its limits. Nodes take turns, by their oldest lot."""
        self._drop_steps()
        for most in (_FOLDED, None):
            flowing = sorted((lot for lot in self._lots if lot.flowing), key=lambda lot: lot.step)
            for node in dict.fromkeys(lot.node for lot in flowing):
                if not self._overflows():
                    return
                own = self.lots([node])
                # A sum takes the room of one update, or two with momentum. It needs no old gains.
                if self._gain_bytes or len(own) > 1 + bool(self._decay and not own[0].is_sum):
                    singles = [lot for lot in own if not lot.is_sum][:most]
                    self._sum_up([lot for lot in own if lot.is_sum] + singles)
                    self._drop_steps()
        while self._lots and self.bytes > self.budget:
            self._lots.remove(oldest := min(self._lots, key=lambda lot: (lot.last, lot.share)))
            if not self.lots([oldest.node]):
                self._beyond.pop(oldest.node, None)

    def _overflows(self) -> bool:
        singles, nodes = sum(not lot.is_sum for lot in self._lots), {lot.node for lot in self._lots}
        return singles > self._rounds * len(nodes) or self.bytes > self.budget

    def _drop_steps(self) -> None:
        """Keep the steps from the oldest that a lot still has to take."""
        now = self._now
        needed = min((lot.step + lot.is_sum for lot in self._lots if lot.flowing), default=now + 1)
        kept = {number: step for number, step in self._steps.items() if number >= needed}
        self._steps = {min(needed - 1, now): (0.0, 0.0)} | kept

    def _sum_up(self, merged: Sequence[Lot]) -> None:
        """Merge lots of one node. What is retracted gets a sum of its own."""
        self._lots = [lot for lot in self._lots if lot not in merged]
        for kept in (1.0, 0.0):
            parts = {lot: part for lot in merged if (part := lot.kept if kept else 1 - lot.kept)}
            if parts:
                first, last = min(lot.first for lot in parts), max(lot.last for lot in parts)
                share = sum(lot.share * part for lot, part in parts.items())
                model, momentum = self._replay(parts)
                vectors = _Packed.of(momentum) if self._decay else None, _Packed.of(model)
                self._lots.append(
                    Lot(merged[0].node, first, last, share, kept, self._now, *vectors)
                )


def _shares(changes: Sequence[_Packed], offered: Sequence[float], inflow: Tensor) -> list[float]:
    """Return each update's weight in the inflow: as offered if that fits, else by least squares."""
    rows = [change.values for change in changes]
    scales = torch.tensor([change.scale for change in changes], dtype=torch.float64)
    shares = torch.tensor(offered, dtype=torch.float64)

    def misfit() -> Tensor:
        rest = inflow.clone()
        for change, share in zip(changes, shares.tolist(), strict=True):
            change.add_to(rest, -share)
        return rest

    shares /= shares.sum().clamp_min(1e-30)
    if not rows or (rest := misfit()).norm() <= _EXACT * inflow.norm():
        return shares.tolist()
    products = torch.zeros(len(rows) + 1, len(rows) + 1, dtype=torch.float64)
    for pieces in zip(*(row.split(_SLICE) for row in (*rows, rest)), strict=True):
        block = torch.stack([piece.double() for piece in pieces])
        products += block @ block.T
    shares += torch.linalg.pinv(products[:-1, :-1], rtol=1e-7) @ products[:-1, -1] / scales
    shares[shares < _EXACT * shares.max()] = 0  # rounding errors of updates that were left out
    return shares.tolist() if misfit().norm() <= _LOOSE * inflow.norm() else [0.0] * len(rows)
