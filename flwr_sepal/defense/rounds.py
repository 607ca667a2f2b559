"""The course of a defended round: screen, judge, aggregate, purify, record.

Both of Flower's strategy APIs are thin layers over this, and nothing here knows of either.
"""

import logging
import secrets
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from flwr_sepal.defense import Defense, Repair, Round, Update, Verdict, VerdictKind, Workbench
from flwr_sepal.defense.books import Books
from flwr_sepal.defense.bounds import BoundedDefense, Bounds
from flwr_sepal.defense.journal import Journal, Repaired
from flwr_sepal.defense.records import RoundRecord
from flwr_sepal.defense.screening import (
    MalformedError,
    Metrics,
    Reply,
    bound_claims,
    encode,
    even_out,
)
from flwr_sepal.nn.runtime import seeded
from flwr_sepal.nn.weights import Weights, conform, is_variance, rescale

_log = logging.getLogger("flwr")


@dataclass(frozen=True)
class Contribution:
    """What the inner strategy gets of a reply: the checked parts, in the dtypes of `as_floats`."""

    node: int
    arrays: dict[str, bytes]
    metrics: Metrics
    weights: Weights


@dataclass(frozen=True)
class Terms:
    """What the inner strategy needs of replies."""

    count: str = "num-examples"
    """The metric that weights a reply."""
    positive: tuple[str, ...] = ()
    """Other metrics that enter its arithmetic. They must be positive, and are bounded."""
    flags: tuple[str, ...] = ()
    """Metrics that it only needs to be there."""
    private: bool = False
    """Under differential privacy, no reply's treatment may depend on another reply."""


Aggregate = Callable[[list[Contribution]], Weights | None]


class Guard:
    """Runs a defense through its rounds. `record` holds the latest round's evidence."""

    def __init__(
        self,
        defense: Defense,
        bench: Workbench,
        terms: Terms,
        claim_limit: float,
        secret: str | None,
    ) -> None:
        self.defense, self.bench, self.terms = defense, bench, terms
        self.record: RoundRecord | None = None
        self.journal, self.books = Journal(), Books()
        self.secret = secret or secrets.token_hex(32)
        self._claim_limit = claim_limit
        self._seconds: dict[str, float] = {}
        with self._stage("prepare", 0):
            defense.prepare(bench)
            self.surrogate = defense.surrogate()

    def state(self) -> dict[str, Any]:
        """Return what a checkpoint keeps between rounds."""
        return {
            "secret": self.secret,
            "model": self.books.model,
            "defense": self.defense.state(),
            "account": self.books.account.state(),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Carry on from a `state`. One of release 0.1 has no account."""
        self.secret, keys = state["secret"], self.bench.parameter_keys
        self.books.restore(state["model"], keys, self.defense.retracts, state.get("account"))
        self.defense.restore(state["defense"])

    def choose(self, number: int, nodes: Sequence[int], count: int) -> list[int] | None:
        """Sample nodes as the defense prefers, or return None if it has no preference."""
        with self._stage("sample", number):
            chances = self.defense.preferences(nodes)
            if chances is None or not 0 < count <= len(nodes):
                return None
            return [nodes[index] for index in torch.tensor(chances).multinomial(count).tolist()]

    def train(
        self,
        round: Round,
        asked: Collection[int],
        replies: Mapping[int, Reply],
        aggregate: Aggregate,
    ) -> Weights | None:
        """Return the new global model, or None to keep the one in `round`."""
        with self._stage("screen", round.number):
            self.books.open(round.model, self.bench.parameter_keys, self.defense.retracts)
            round = replace(round, account=self.books.account)
            updates, verdicts = self._screen(round.model, asked, replies)
        if self.terms.private:
            verdicts |= {update.node: Verdict() for update in updates}
            contributions = self._equalize(round.model, updates, asked, replies)
        else:
            if updates:
                round, judged = self._decide(replace(round, updates=updates))
                verdicts |= judged
            sent = {update.node: update.weights for update in updates}
            contributions = self._rebuild(round, verdicts, replies, sent)
        total = aggregate(contributions) if contributions else None
        passed = [Update(c.node, c.weights, c.metrics[self.terms.count]) for c in contributions]
        # Subtracting an update from a noised model would reveal it.
        return self.conclude(round, total, verdicts, () if self.terms.private else passed)

    def conclude(
        self,
        round: Round,
        aggregate: Weights | None,
        verdicts: dict[int, Verdict],
        passed: Sequence[Update] = (),
    ) -> Weights | None:
        """Book the updates that were `passed` on, purify their aggregate, and record the round."""
        number, repair = round.number, Repair(None)
        if aggregate is not None:
            aggregate = _sound(aggregate, round.model)
            repair = Repair(aggregate) if _finite(aggregate) else _NOT_FINITE
        if (before := repair.weights) is not None:
            with self._stage("purify", number):
                if passed:
                    self.books.enter(round, passed, before)
                repair = self._purify(round, before)
        after, keys, repaired = repair.weights, self.bench.parameter_keys, False
        with self._stage("purify", number):
            if before and after:
                self.books.close(before, after)
            elif aggregate:
                self.books.refuse()
        self.books.model = _sound(after, round.model) if after else round.model
        if before and after and (repaired := any(after[key] is not before[key] for key in keys)):
            self.journal.latest_repair = Repaired(number, before, after, repair.removed)
        self.record = RoundRecord(
            number,
            verdicts,
            after is not None,
            repair.evidence,
            self._seconds,
            {},
            repaired,
            repair.removed if repaired else (),
            repair.model,
            self.defense.false_alarms(),
        )
        self.journal.add(self.record, after or round.model)
        self._seconds = {}
        for node, verdict in sorted(self.record.rejected.items()):
            _log.info("Sepal rejected node %d: %s", node, verdict.reason)
        if repair.weights is None:
            _log.warning("Sepal keeps the global model: %s", self.record.why_unchanged())
            return None
        return self.books.model

    def evaluate(self, asked: Collection[int], replies: Mapping[int, Reply]) -> dict[int, Metrics]:
        """Return the usable evaluation replies. `record.evaluation` names what was wrong."""
        usable, faults = {}, {}
        for node in sorted(asked):
            try:
                replies.get(node, _SILENCE).check([self.terms.count])
                usable[node] = replies[node].metrics
            except MalformedError as fault:
                faults[node] = str(fault)
        evened = self._even_out(list(usable.values()), [self.terms.count])
        for node, (metrics, replaced) in zip(usable, evened, strict=True):
            usable[node] = metrics
            if replaced:
                faults[node] = f"missing or unusable metrics were replaced: {replaced[:5]}"
        for node, reason in faults.items():
            _log.info("Sepal screened the evaluation of node %d: %s", node, reason)
        if self.record:
            self.record = replace(self.record, evaluation=faults)
        return usable

    @contextmanager
    def _stage(self, name: str, number: int) -> Iterator[None]:
        started = time.perf_counter()
        with seeded(self.secret, name, number):
            yield
        self._seconds[name] = self._seconds.get(name, 0.0) + time.perf_counter() - started

    def _decide(self, round: Round) -> tuple[Round, dict[int, Verdict]]:
        """Return the round with its updates as they count, and a verdict on each that was sent."""
        if not isinstance(self.defense, BoundedDefense):
            claims = bound_claims([update.examples for update in round.updates], self._claim_limit)
            updates = [replace(u, examples=n) for u, n in zip(round.updates, claims, strict=True)]
            round = replace(round, updates=updates)
            return round, self._judge(round)
        with self._stage("bound", round.number):
            bounds = Bounds(self.defense, round, self._claim_limit)
            round = replace(round, updates=bounds.admitted)
        judged = self._judge(round)
        with self._stage("bound", round.number):
            updates, verdicts = bounds.settle(judged)
        return round if updates is round.updates else replace(round, updates=updates), verdicts

    def _judge(self, round: Round) -> dict[int, Verdict]:
        with self._stage("judge", round.number):
            judged = self.defense.judge(round) if round.updates else []
        return {update.node: verdict for update, verdict in zip(round.updates, judged, strict=True)}

    def _purify(self, round: Round, aggregate: Weights) -> Repair:
        """The defense gets a copy to write to. What it leaves equal stays the same tensor."""
        repair = self.defense.purify(round, {k: value.clone() for k, value in aggregate.items()})
        if repair.weights is None:
            return repair
        changed = {k: v for k, v in repair.weights.items() if not torch.equal(v, aggregate[k])}
        return replace(repair, weights=aggregate | changed) if _finite(changed) else _NOT_FINITE

    def _screen(
        self, model: Weights, asked: Collection[int], replies: Mapping[int, Reply]
    ) -> tuple[list[Update], dict[int, Verdict]]:
        updates, dropped = [], {}
        for node in asked:
            reply = replies.get(node, _SILENCE)
            try:
                reply.check([self.terms.count, *self.terms.positive])
                updates.append(Update(node, reply.weights(model), reply.metrics[self.terms.count]))
            except MalformedError as fault:
                kind = VerdictKind.ABSENT if reply.absent else VerdictKind.MALFORMED
                dropped[node] = Verdict(False, str(fault), kind=kind)
        # Neither node ids nor the order of arrival may change the result.
        updates.sort(key=lambda u: ([replies[u.node].arrays[key] for key in model], u.examples))
        return updates, dropped

    def _even_out(
        self, records: Sequence[Metrics], bounded: Sequence[str]
    ) -> list[tuple[Metrics, list[str]]]:
        records = [dict(record) for record in records]
        for key in bounded:
            claims = bound_claims([record[key] for record in records], self._claim_limit)
            for record, claim in zip(records, claims, strict=True):
                record[key] = claim
        return even_out(records)

    def _rebuild(
        self,
        round: Round,
        verdicts: dict[int, Verdict],
        replies: Mapping[int, Reply],
        sent: Mapping[int, Weights],
    ) -> list[Contribution]:
        """Weight and scale the accepted updates as their verdicts say."""
        accepted = [update for update in round.updates if verdicts[update.node].accepted]
        count = self.terms.count
        reported = [replies[u.node].metrics | {count: u.examples} for u in accepted]
        contributions = []
        for update, (metrics, replaced) in zip(
            accepted, self._even_out(reported, self.terms.positive), strict=True
        ):
            verdict, weights = verdicts[update.node], update.weights
            if verdict.scale != 1:
                weights = rescale(weights, round.model, verdict.scale, self.bench.parameter_keys)
            if verdict.weight is not None:
                metrics[count] = verdict.weight
            if replaced:
                evidence = {**verdict.evidence, "metrics-replaced": replaced}
                verdicts[update.node] = replace(verdict, evidence=evidence)
            arrays = {
                key: replies[update.node].arrays[key]
                if value is sent[update.node][key]
                else encode(value)
                for key, value in as_floats(weights).items()
            }
            contributions.append(Contribution(update.node, arrays, metrics, weights))
        return contributions

    def _equalize(
        self,
        model: Weights,
        updates: Sequence[Update],
        asked: Collection[int],
        replies: Mapping[int, Reply],
    ) -> list[Contribution]:
        """Give every sampled node the same weight, and let a dropped one count as no change.

        The noise is sized for that. Any other course would let one node move the mean further.
        """
        sent = {update.node: update.weights for update in updates}
        nodes = [*sent, *sorted(set(asked) - sent.keys())]
        fixed = dict.fromkeys(self.terms.flags, 0)
        reported = [replies[node].metrics if node in sent else {} for node in nodes]
        reported = [
            metrics | {key: int(bool(metrics.get(key))) for key in fixed} | {self.terms.count: 1}
            for metrics in reported
        ]
        models = (_distinct(sent.get(node, model), model) for node in nodes)
        return [
            Contribution(node, _encoded(weights), metrics, weights)
            for node, weights, (metrics, _) in zip(nodes, models, even_out(reported), strict=True)
        ]


_SILENCE = Reply(fault="no reply", absent=True)
_NOT_FINITE = Repair(None, {"refused": "the new model has weights that are not finite"})


def as_floats(weights: Weights) -> Weights:
    """Some strategies do arithmetic in place, which fails on a model's integer counters."""
    return {k: v if v.is_floating_point() else v.double() for k, v in weights.items()}


def _encoded(weights: Weights) -> dict[str, bytes]:
    return {key: encode(value) for key, value in as_floats(weights).items()}


def _distinct(weights: Weights, model: Weights) -> Weights:
    """Flower's clipping divides by an update's length, so one of none gets a millionth."""
    keys = [key for key, value in model.items() if value.is_floating_point() and value.numel()]
    if any((weights[key] - model[key]).abs().max() > 1e-15 for key in keys):
        return weights
    return weights | {keys[0]: model[keys[0]] + 1e-6 * (1 + model[keys[0]].abs())}


def _finite(weights: Weights) -> bool:
    return all(np.isfinite(value.numpy()).all() for value in weights.values())


def _sound(weights: Weights, model: Weights) -> Weights:
    """Undo what strategies do to dtypes, and server optimizers and noise to variances."""
    return {
        key: torch.where(value < 0, model[key], value) if is_variance(key) else value
        for key, value in conform(weights, model).items()
    }
