"""Fit a defense to what the nodes exchange, which only the first global arrays show."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from flwr_sepal.defense import Defense, Repair, Round, Workbench
from flwr_sepal.defense.blind import BlindWorkbench
from flwr_sepal.defense.bounds import BoundedDefense
from flwr_sepal.defense.contributions import Terms
from flwr_sepal.defense.rounds import Guard
from flwr_sepal.defense.screening import Reply, encode
from flwr_sepal.flower.exchange import Exchange, widen
from flwr_sepal.nn.batchnorm import estimate_statistics, norm_layers, unestimated_statistics
from flwr_sepal.nn.listing import longest_listed
from flwr_sepal.nn.runtime import seeded, with_gradients
from flwr_sepal.nn.weights import Weights, is_statistic, parameter_keys
from flwr_sepal.triggers.probes import make_blobs

_log = logging.getLogger("flwr")
_ESTIMATION_IMAGES = 64


def without_search(terms: Terms) -> Defense:
    """Bounds compare updates with each other, which differential privacy forbids."""
    return Defense() if terms.private else BoundedDefense()


def exported(state: Mapping[str, Any]) -> Weights | None:
    """Copy the global model out of a guard's `state`: what nodes exchange, under their names for
    it, or under the model's if they send a list."""
    model = state["model"]
    return model and {name: model[key].clone() for name, key in state["arrays"]}


class FittingGuard(Guard):
    """The weights of its rounds hold what is exchanged, under the model's keys.

    Where nodes keep BatchNorm's statistics to themselves, and the model has none worth the name,
    the weights also hold the server's estimate of those. It never goes out.
    `chosen` says that the caller named the defense, so that no other may take its place.
    """

    exchange: Exchange

    def __init__(self, model: nn.Module | None, chosen: bool, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._model, self._chosen = model, chosen
        self._state: Weights | None = None
        self._fitted: set[str] = set()
        self._estimates: Weights = {}
        if isinstance(self.bench, BlindWorkbench):
            self._announce(self.bench)
        else:
            self._state = self.bench.classifier.weights
            self._fitted = set(self._state)

    def first_arrays(self, samples: Iterable[Sequence[Tensor]]) -> Weights | None:
        """Return the part of the server's model that nodes list, as some `samples` of theirs show.

        Their values are never used.
        """
        if self._model is None:
            return None
        state = self._state or self._model.state_dict()
        return {key: widen(state[key].cpu()) for key in longest_listed(samples, self._model)}

    @with_gradients()
    def meet(self, sent: Weights) -> Weights:
        """Return the model of a round that begins with these global arrays."""
        if not hasattr(self, "exchange") or not self.exchange.fits(sent):
            self.exchange = Exchange(sent, self._model, self._state)
            self._fit(self.exchange.inward(sent))
        self.exchange.note_dtypes(sent)
        model = self.exchange.inward(sent)
        self._estimates = self._estimate(model) if self._fitted - model.keys() else {}
        return model | self._estimates

    def inward(self, arrays: Weights) -> Weights:
        return self.exchange.inward(arrays) | self._estimates

    def read(self, replies: Mapping[int, Reply]) -> dict[int, Reply]:
        """Give replies the dtypes and the entries of the round's model."""
        sent = {frozenset(reply.arrays) for reply in replies.values() if not reply.fault}
        if len(sent) == 1 and (lacking := set(self.exchange.names.values()) - sent.pop()):
            _log.warning(
                "Sepal: no reply holds %r. If the nodes keep it to themselves, "
                "start from only those arrays that they send",
                min(lacking),
            )
        estimates = {key: encode(value) for key, value in self._estimates.items()}
        widened = {node: self.exchange.widened(reply) for node, reply in replies.items()}
        return {n: replace(r, arrays={**r.arrays, **estimates}) for n, r in widened.items()}

    def state(self) -> dict[str, Any]:
        """`arrays` pairs each name that `exported` gives with the model's key."""
        names = self.exchange.names if hasattr(self, "exchange") else {}
        pairs = [[key if name.isdecimal() else name, key] for name, key in names.items()]
        return super().state() | {"arrays": pairs}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._fit(state["model"])
        super().restore(state)

    def _purify(self, round: Round, aggregate: Weights) -> Repair:
        """No node receives the estimates, so a change in them is no part of a repair."""
        repair = super()._purify(round, aggregate)
        kept = {key: aggregate[key] for key in self._estimates}
        return replace(repair, weights=repair.weights and repair.weights | kept)

    def _fit(self, weights: Weights) -> None:
        """Prepare the defense again, unless it was prepared for just these entries."""
        model, bench, keys = self._model, self.bench, set(weights)
        if isinstance(bench, BlindWorkbench):
            reason = bench.reason
        else:
            assert model is not None
            if not (reason := _personal_head(model, keys)):
                keys |= unestimated_statistics(model, keys)
        if keys == self._fitted:
            return
        if reason:
            self.bench = BlindWorkbench(reason, _trained(weights, model))
            if not self._chosen:
                self.defense = without_search(self.terms)
            if not isinstance(bench, BlindWorkbench):
                self._announce(self.bench)
        else:
            if self.books.model:
                bench.classifier.load(self.books.model)
            self.bench = Workbench(bench.classifier.fix_all_but(keys), bench.clean_data)
            _log.info("Sepal: %d arrays are exchanged; the rest come from model=", len(weights))
        with self._stage("prepare", 0):
            self.defense.prepare(self.bench)
        self._fitted, self.books.model = keys, None

    def _announce(self, bench: BlindWorkbench) -> None:
        if not self._chosen:
            done = "screened" if self.terms.private else "screened and bounded"
            _log.warning("Sepal runs no trigger search; replies are %s: %s", done, bench.reason)

    def _estimate(self, model: Weights) -> Weights:
        classifier, clean = self.bench.classifier, self.bench.clean_data
        with seeded(self.secret, "statistics"):
            count, shape = _ESTIMATION_IMAGES, classifier.shape
            images = clean.sample(count).images if clean else make_blobs(count, shape)
        classifier.load(classifier.weights | model)
        return estimate_statistics(classifier, self._fitted - model.keys(), images)


def _trained(weights: Weights, model: nn.Module | None) -> list[str]:
    floats = [key for key, value in weights.items() if value.is_floating_point()]
    named = set(floats if model is None else parameter_keys(model))
    return [key for key in floats if key in named and not is_statistic(key)]


def _personal_head(model: nn.Module, keys: set[str]) -> str:
    """Return why the server's copy says nothing of the nodes' answers, if that is so."""
    state, norms = model.state_dict(keep_vars=True), norm_layers(model)
    own = [key for key in parameter_keys(model) if key.rpartition(".")[0] not in norms]
    shared = {id(state[key]) for key in keys}
    if not own or id(state[own[-1]]) in shared or not state[own[-1]].requires_grad:
        return ""
    return (
        f"the nodes keep the last layer ({own[-1]!r}) to themselves, so the server cannot know "
        "their answers; if they never train it, freeze it in model="
    )
