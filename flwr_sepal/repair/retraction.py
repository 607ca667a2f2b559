"""The account of what each node has put into the global model, and the means to take it out.

A server moves the model by ``gain * momentum``, where ``momentum = decay * momentum + inflow`` and
the inflow is a weighted sum of the round's updates. FedAvg has gain 1 and decay 0. That is linear
in the updates, so each one's part in the model and in the momentum can be followed. The account
leaves alone what is not: how an update moved later updates, and an optimizer's second moments.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from flwr_sepal.nn.weights import Weights, flatten, unflatten

BUDGET = 2048 << 20
"""Bytes that an account may take, unless told otherwise."""
MOST_ROUNDS = 100
"""Rounds that are held update by update. More would only slow the checkpoints of small models."""

_SPENT = 1e-5  # an update has left the momentum once this share of it remains
_EXACT, _LOOSE = 5e-3, 0.5  # what a weighted sum leaves unexplained, as a share of the inflow
_SLICE = 1 << 16
_SUMS = -1  # in place of a round: running sums all follow one course


@dataclass(frozen=True)
class Step:
    """How one round moved the model. Vectors are laid out as the account's `keys`."""

    inflow: Tensor
    decay: float = 0.0
    gain: Tensor | float = 1.0


class Optimizer:
    """How a server turns a round's updates into a step. This one keeps nothing between rounds."""

    def step(self, moved: Tensor, largest: Callable[[], Tensor]) -> Step:
        """Explain how the parameters `moved`. `largest` gives each one's top weighted change."""
        return Step(moved)

    def amend(self, repair: Weights, momentum: Tensor | None) -> None:
        """Add a repair to the server's own copy of the model, and `momentum` to its momentum."""

    def undo(self) -> None:
        """Forget the latest step."""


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
    flowing: Tensor | None = None
    scale: float = 1.0
    """`flowing` times `scale` entered the momentum. A single update is held in 16 bits."""
    settled: Tensor | None = None
    """What a running sum has already added to the model."""

    @property
    def is_sum(self) -> bool:
        return self.settled is not None

    @property
    def bytes(self) -> int:
        return sum(each.nbytes for each in (self.flowing, self.settled) if each is not None)


@dataclass(frozen=True)
class _Course:
    """Of a round's inflow, `reach` times it is in the model and `carry` times it in momentum."""

    reach: Tensor | float = 0.0
    carry: float = 1.0

    def after(self, step: Step) -> "_Course":
        carry = self.carry * step.decay
        if carry < _SPENT:
            return _Course(self.reach, 0.0)
        return _Course(self.reach + step.gain * carry, carry)


class Account:
    """A defense uses `lots`, `effect`, `retract` and `give_back`; the round does the rest.

    Parameters
    ----------
    like : dict of tensors
        The parameters that the account covers, in the order of its vectors.
    budget : int
        Bytes that it may hold between rounds. The oldest rounds are folded into a running sum for
        each node. If even the sums are too many, those of the longest silent nodes are forgotten.
    rounds : int
        How many of the latest rounds it may hold update by update.
    """

    def __init__(self, like: Weights, budget: int = BUDGET, rounds: int = MOST_ROUNDS) -> None:
        self.keys, self.budget, self._rounds = list(like), budget, rounds
        self._size = sum(value.numel() for value in like.values())
        self._lots: list[Lot] = []
        self._courses: dict[int, _Course] = {}
        self._decay = 0.0
        self._mark()

    @property
    def bytes(self) -> int:
        reaches = (each.reach for each in self._courses.values())
        shared = sum(reach.nbytes for reach in reaches if isinstance(reach, Tensor))
        return shared + sum(lot.bytes for lot in self._lots)

    def lots(self, nodes: Collection[int] | None = None, since: int = 0) -> list[Lot]:
        """List the nodes' lots from a round on, oldest first, retracted ones included.

        A running sum cannot be split, so one that reaches round `since` is listed whole.
        """
        lots = (lot for lot in self._lots if nodes is None or lot.node in nodes)
        return sorted((lot for lot in lots if lot.last >= since), key=lambda lot: lot.last)

    def effect(self, lots: Iterable[Lot]) -> Tensor:
        """Return what the lots add to the parameters now, as one vector."""
        return self._in_model({lot: lot.kept for lot in lots})

    def retract(self, weights: Weights, lots: Iterable[Lot], part: float = 1.0) -> Weights:
        """Return `weights` less `part` of the lots' `effect`. As much leaves the momentum."""
        if not 0 <= part <= 1:
            raise ValueError(f"part={part} must be between 0 and 1")
        return self._keep(weights, {lot: lot.kept * (1 - part) for lot in lots})

    def give_back(self, weights: Weights, lots: Iterable[Lot]) -> Weights:
        """Return `weights` with the lots as they would stand had they never been retracted."""
        return self._keep(weights, dict.fromkeys(lots, 1.0))

    def book(self, number: int, changes: Iterable[tuple[int, Tensor, float]], step: Step) -> None:
        """Follow one step of the model, and enter the updates that it was made of.

        `changes` holds each node, its change to the parameters, and the weight that it was
        offered with. The real shares are read off the step, since a strategy may select or
        reweigh. A step that is far from every weighted sum of the changes enters none of them.
        """
        self._courses = {key: course.after(step) for key, course in self._courses.items()}
        self._decay = step.decay
        offers = []
        for node, change, weight in changes if self.budget else ():
            scale = float(change.abs().max()) or 1.0
            offers.append(Lot(node, number, number, weight, 1.0, (change / scale).half(), scale))
        for lot, share in zip(offers, _shares(offers, step.inflow), strict=True):
            if share > 0:
                self._lots.append(replace(lot, share=share, scale=share * lot.scale))
                self._courses[number] = _Course(step.gain)

    def settle(self) -> Tensor | None:
        """End a round whose model was kept. Returns what must be added to the momentum."""
        moved = {lot: lot.kept - self._marked.get(lot, 1.0) for lot in self._lots}
        owed = self._in_momentum(moved) if any(moved.values()) else None
        moved.clear()  # so that each old sum is freed as its successor is made
        self._marked.clear()
        self._fold()
        self._mark()
        return owed

    def revert(self) -> None:
        """End a round whose model was refused: undo its entries and retractions."""
        self._lots, self._courses = list(self._marked), dict(self._marked_courses)
        self.undo_retractions()

    def undo_retractions(self) -> None:
        """Take back what was retracted or given back in this round."""
        for lot in self._lots:
            lot.kept = self._marked.get(lot, 1.0)

    def state(self) -> dict[str, Any]:
        """Return what a checkpoint keeps, between rounds. No tensor is ever written to."""
        return {
            "lots": [dict(vars(lot)) for lot in self._lots],
            "courses": {key: dict(vars(course)) for key, course in self._courses.items()},
            "decay": self._decay,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self._lots = [Lot(**fields) for fields in state["lots"]]
        self._courses = {key: _Course(**fields) for key, fields in state["courses"].items()}
        self._decay = state["decay"]
        self._mark()

    def _mark(self) -> None:
        self._marked = {lot: lot.kept for lot in self._lots}
        self._marked_courses = dict(self._courses)

    def _course(self, lot: Lot) -> _Course:
        return self._courses[_SUMS if lot.is_sum else lot.last]

    def _in_model(self, parts: Mapping[Lot, float]) -> Tensor:
        total = torch.zeros(self._size)
        for lot, part in parts.items():
            if part and lot.settled is not None:
                total.add_(lot.settled, alpha=part)
            if part and lot.flowing is not None:
                total.add_(lot.flowing.float() * self._course(lot).reach, alpha=part * lot.scale)
        return total

    def _in_momentum(self, parts: Mapping[Lot, float]) -> Tensor:
        total = torch.zeros(self._size)
        for lot, part in parts.items():
            if part and lot.flowing is not None:
                total.add_(lot.flowing, alpha=part * lot.scale * self._course(lot).carry)
        return total

    def _keep(self, weights: Weights, kept: Mapping[Lot, float]) -> Weights:
        if not kept.keys() <= set(self._lots):
            raise ValueError("a lot is valid for one round; ask the account for its lots again")
        moved = {lot: part - lot.kept for lot, part in kept.items()}
        if not any(moved.values()):
            return weights
        parameters = flatten(weights, self.keys) + self._in_model(moved)
        for lot, part in kept.items():
            lot.kept = part
        return unflatten(parameters, weights, self.keys)

    def _fold(self) -> None:
        """Bring the running sums up to date, and the account within its budget."""
        for node in {lot.node for lot in self._lots if lot.is_sum and lot.flowing is not None}:
            self._sum_up(node, _SUMS)
        self._courses[_SUMS] = _Course()
        rounds = sorted(self._courses.keys() - {_SUMS})
        while rounds and (len(rounds) > self._rounds or self.bytes > self.budget):
            oldest = rounds.pop(0)
            for node in [lot.node for lot in self._lots if not lot.is_sum and lot.last == oldest]:
                self._sum_up(node, oldest)
            del self._courses[oldest]
        while self._lots and self.bytes > self.budget:
            self._lots.remove(min(self._lots, key=lambda lot: (lot.last, lot.share)))

    def _sum_up(self, node: int, number: int) -> None:
        """Merge a node's sums and its update of one round. What is retracted gets its own sum."""
        merged = [
            lot for lot in self._lots if lot.node == node and (lot.is_sum or lot.last == number)
        ]
        self._lots = [lot for lot in self._lots if lot not in merged]
        flows = self._decay and any(self._course(lot).carry for lot in merged)
        for kept in (1.0, 0.0):
            parts = {lot: part for lot in merged if (part := lot.kept if kept else 1 - lot.kept)}
            if parts:
                first, last = min(lot.first for lot in parts), max(lot.last for lot in parts)
                share = sum(lot.share * part for lot, part in parts.items())
                flowing = self._in_momentum(parts) if flows else None
                self._lots.append(
                    Lot(node, first, last, share, kept, flowing, 1.0, self._in_model(parts))
                )


def _shares(offers: Sequence[Lot], inflow: Tensor) -> list[float]:
    """Return each update's weight in the inflow: as offered if that fits, else by least squares."""
    rows = [lot.flowing for lot in offers if lot.flowing is not None]
    scales = torch.tensor([lot.scale for lot in offers], dtype=torch.float64)
    shares = torch.tensor([lot.share for lot in offers], dtype=torch.float64)

    def misfit() -> Tensor:
        rest = inflow.clone()
        for row, amount in zip(rows, (shares * scales).tolist(), strict=True):
            rest.sub_(row, alpha=amount)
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
