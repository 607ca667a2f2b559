"""What `Defended` does in the same way under both of Flower's APIs."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from logging import WARNING
from typing import Any

from flwr.common import log

from flwr_sepal.defense import Federation, Round
from flwr_sepal.defense.rounds import Contribution, Guard
from flwr_sepal.defense.screening import MalformedError, Reply
from flwr_sepal.errors import SetupError
from flwr_sepal.flower import deltas, inner
from flwr_sepal.flower.controls import Controls
from flwr_sepal.flower.optimizers import optimizer_of
from flwr_sepal.flower.setup import array_names
from flwr_sepal.nn.weights import Weights, weighted_mean

Combine = Callable[[list[Contribution]], Weights | None]
"""The inner strategy's aggregation. It returns the global arrays, under their own names."""

TWICE = Reply(fault="two replies claim to be this node's")


class Wrapper(Controls):
    """Attributes that the wrapper lacks are read from the inner strategy, and set there."""

    strategy: Any

    def __init__(self, strategy: Any, guard: Guard, node_timeout: float) -> None:
        vars(self).update(strategy=strategy, guard=guard)
        self._node_timeout = node_timeout
        self._round = Round(0, {}, [], guard.bench)
        self._names: dict[str, str] = {}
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
        self._names = array_names(sent, self.guard.bench)
        number = max(server_round, self.record.number + 1 if self.record else 0)
        self._round = Round(number, self._named(sent), [], self.guard.bench, federation)
        if self._optimizer:
            keys = self.guard.bench.parameter_keys
            self._optimizer.begin(server_round, self._round.model, self._names, keys)

    def _named(self, arrays: Weights) -> Weights:
        return {key: arrays[name] for name, key in self._names.items()}

    def _train(
        self, asked: Collection[int], replies: Mapping[int, Reply], combine: Combine
    ) -> Weights | None:
        """Return the new global arrays, or None to keep the old ones."""
        model, keys = self._round.model, self.guard.bench.parameter_keys
        present = sum(not reply.absent for reply in replies.values())
        suspect = self._may_be_changes(replies.values())

        def aggregate(contributions: list[Contribution]) -> Weights | None:
            count = len(contributions)
            with inner.quorum(self.strategy, max(present, count), count) as copies:
                arrays = combine(contributions * copies) if copies else None
            if arrays is None:
                return None
            if suspect:
                sent = [each.weights for each in contributions]
                counts = [each.metrics[self.guard.terms.count] for each in contributions]
                mean = weighted_mean(sent, counts)
                if deltas.adds_replies(model, mean, self._named(arrays), keys):
                    raise SetupError(f"the strategy adds the replies to the model. {deltas.REMEDY}")
            return self._named(arrays)

        return self._outgoing(self.guard.train(self._round, asked, replies, aggregate))

    def _outgoing(self, weights: Weights | None) -> Weights | None:
        return weights and {name: weights[key] for name, key in self._names.items()}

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
