"""What `Defended` does in the same way under both of Flower's APIs."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from logging import WARNING
from typing import Any

from flwr.common import log
from torch import nn

from flwr_sepal.defense import Federation, Round
from flwr_sepal.defense.contributions import Contribution
from flwr_sepal.defense.screening import MalformedError, Reply
from flwr_sepal.errors import SetupError, suggest
from flwr_sepal.flower import deltas, inner
from flwr_sepal.flower.controls import Controls
from flwr_sepal.flower.fitting import FittingGuard
from flwr_sepal.flower.optimizers import optimizer_of
from flwr_sepal.flower.oversight import Oversight, OversightOptions
from flwr_sepal.flower.setup import GuardOptions, make_guard
from flwr_sepal.nn.weights import Weights, weighted_mean

Combine = Callable[[list[Contribution]], Weights | None]
"""The inner strategy's aggregation. It returns the global arrays, under their own names."""

TWICE = Reply(fault="two replies claim to be this node's")


class DefendedOptions(GuardOptions, OversightOptions):
    """The keywords of `Defended` that both APIs have."""


def refuse_unknown(keywords: Iterable[str], *own: str) -> None:
    known = [*own, "model", "input_shape", "node_timeout", *DefendedOptions.__annotations__]
    for keyword in keywords:
        if keyword not in known:
            remedy = suggest(keyword, known)
            raise TypeError(f"Defended() got an unexpected keyword argument {keyword!r}; {remedy}")


class Wrapper(Controls):
    """Attributes that the wrapper lacks are read from the inner strategy, and set there."""

    strategy: Any
    guard: FittingGuard

    def __init__(
        self,
        strategy: Any,
        model: nn.Module | None,
        input_shape: Sequence[int] | None,
        node_timeout: float,
        problems: Sequence[str],
        options: Mapping[str, Any],
    ) -> None:
        rest = dict(options)
        own = {key: rest.pop(key) for key in OversightOptions.__annotations__ if key in rest}
        self._oversight = oversight = Oversight(**own)
        try:
            if oversight.memory and oversight.memory.saved:  # `prepare` must draw as it did before
                rest["secret"] = oversight.memory.saved["secret"]
            guard = make_guard(strategy, model, input_shape, problems, **rest)
            oversight.attach(guard, model)
        except BaseException:
            oversight.close()
            raise
        vars(self).update(strategy=strategy, guard=guard)
        self._node_timeout = node_timeout
        self._round = Round(0, {}, [], guard.bench)
        self._optimizer = optimizer_of(strategy)
        guard.books.optimizer = self._optimizer or guard.books.optimizer
        self._outermost = False
        self._has_seen_weights = False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "strategy" not in vars(self):
            raise AttributeError(name)
        return getattr(self.strategy, name)

    def __setattr__(self, name: str, value: Any) -> None:
        own = name.startswith("_") or name in vars(self) or hasattr(type(self), name)
        if own or "strategy" not in vars(self):
            super().__setattr__(name, value)
        else:
            setattr(self.strategy, name, value)

    def _open(self, server_round: int, sent: Weights, federation: Federation) -> None:
        """Begin a round from the global arrays that go out."""
        if not self._outermost:
            inner.refuse_outer_privacy(self)
            self._outermost = True
        self._oversight.begin_round(model := self.guard.meet(sent))
        number = max(server_round, self._oversight.standings.round + 1)
        self._round = Round(number, model, [], self.guard.bench, federation)
        if self._optimizer:
            keys = self.guard.bench.parameter_keys
            self._optimizer.begin(server_round, self._round.model, self._names, keys)

    @property
    def _names(self) -> dict[str, str]:
        """The model's key for each global array."""
        return self.guard.exchange.names

    def _train(
        self, asked: Collection[int], replies: Mapping[int, Reply], combine: Combine
    ) -> Weights | None:
        """Return the new global arrays, or None to keep the old ones."""
        model, keys = self._round.model, self.guard.bench.parameter_keys
        self._oversight.take_orders()
        replies = self.guard.read(replies)
        answered = {node for node, reply in replies.items() if not reply.absent}
        present = len(answered | set(filter(self.guard.shuns, asked)))
        made: list[Weights] = []
        suspect = self._may_be_changes(replies.values())

        def aggregate(contributions: list[Contribution]) -> Weights | None:
            count = len(contributions)
            with inner.quorum(self.strategy, max(present, count), count) as copies:
                arrays = combine(contributions * copies) if copies else None
            if arrays is None:
                return None
            made.append(arrays)
            if suspect:
                sent = [each.weights for each in contributions]
                counts = [each.metrics[self.guard.terms.count] for each in contributions]
                mean = weighted_mean(sent, counts)
                if deltas.adds_replies(model, mean, self.guard.inward(arrays), keys):
                    raise SetupError(f"the strategy adds the replies to the model. {deltas.REMEDY}")
            return self.guard.inward(arrays)

        weights = self.guard.train(self._round, asked, replies, aggregate)
        return self._end(weights, made[0] if made else None)

    def _end(self, weights: Weights | None, untouched: Weights | None) -> Weights | None:
        """Choose between the guard's model and the inner strategy's `untouched` arrays."""
        self._oversight.end_round()
        return (
            untouched if self.guard.watching else weights and self.guard.exchange.outward(weights)
        )

    def _may_be_changes(self, replies: Collection[Reply]) -> bool:
        """Warn until a reply has looked like weights. Only a strategy of one's own can add them."""
        if self._has_seen_weights:
            return False
        model, readable = self._round.model, []
        for reply in replies:
            with suppress(MalformedError):
                readable.append(reply.weights(model))
        if not deltas.look_like_changes(model, readable, self.guard.bench.parameter_keys):
            self._has_seen_weights = bool(readable)
            return False
        log(WARNING, "No reply resembles the model that went out. %s", deltas.REMEDY)
        method = "aggregate_fit" if hasattr(self.strategy, "aggregate_fit") else "aggregate_train"
        return not inner.is_built_in(self.strategy, method)
