"""The course of a defended round: screen, judge, aggregate, purify, record.

Both of Flower's strategy APIs are thin layers over this, and nothing here knows of either.
"""

import logging
import secrets
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from flwr_sepal.defense import (
    Defense,
    ModelStatus,
    Repair,
    Round,
    Update,
    Verdict,
    VerdictKind,
    Workbench,
)
from flwr_sepal.defense.books import Books
from flwr_sepal.defense.bounds import BoundedDefense, Bounds
from flwr_sepal.defense.contributions import Contribution, Handover, Terms
from flwr_sepal.defense.journal import Journal, Repaired
from flwr_sepal.defense.records import RoundRecord
from flwr_sepal.defense.screening import MalformedError, Metrics, Reply, bound_claims
from flwr_sepal.nn.runtime import seeded, with_gradients
from flwr_sepal.nn.weights import Weights, conform, is_variance
from flwr_sepal.store.standings import label

_log = logging.getLogger("flwr")


Aggregate = Callable[[list[Contribution]], Weights | None]


class Guard:
    """Runs a defense through its rounds. `record` holds the latest round's evidence.

    While it is `watching`, the defense works as ever, and nothing that it decides is carried out.
    """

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
        self.watching, self.names = False, dict[int, str]()
        self._claim_limit, self._handover = claim_limit, Handover(terms, claim_limit)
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
            **self.books.state(),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Carry on from a `state`. One of release 0.1 has no account."""
        self.secret, keys = state["secret"], self.bench.parameter_keys
        self.books.restore(state["model"], keys, self.defense.retracts, state)
        if state["defense"] is not None:
            self.defense.restore(state["defense"])

    def ban(self, node: int) -> None:
        self.books.banned.add(node)
        self.books.pardoned.discard(node)

    def pardon(self, node: int) -> None:
        self.books.banned.discard(node)
        self.books.pardoned.add(node)
        self.defense.pardon(node)

    def shuns(self, node: int) -> bool:
        """Tell whether a node must be sent nothing."""
        return node in self.books.banned and not self.watching

    def choose(self, number: int, nodes: Sequence[int], count: int) -> list[int] | None:
        """Sample nodes as the defense prefers and banned ones last, or return None if any do."""
        if self.watching or not 0 < count <= len(nodes):
            return None
        with self._stage("sample", number):
            shunned = [node for node in nodes if self.shuns(node)]
            free = [node for node in nodes if not self.shuns(node)]
            chances = self.defense.preferences(free)
            if not free or (chances is None and (not shunned or self.terms.private)):
                return None
            drawn = torch.tensor(chances or [1.0] * len(free)).multinomial(min(count, len(free)))
            return [*(free[index] for index in drawn.tolist()), *shunned][:count]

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
            round = replace(round, account=self.books.account, enforced=not self.watching)
            updates, verdicts = self._screen(round.model, asked, replies)
        sent = {update.node: update.weights for update in updates}
        verdicts |= dict.fromkeys(sent.keys() & self.books.banned, _BANNED)
        updates = [update for update in updates if update.node not in verdicts]
        if self.terms.private:
            verdicts |= {update.node: Verdict() for update in updates}
        elif updates:
            round, judged = self._decide(replace(round, updates=updates))
            verdicts |= judged
        if self.watching:
            own = ((node, reply) for node, reply in replies.items() if node in sent)
            contributions = [Contribution(n, dict(r.arrays), r.metrics, sent[n]) for n, r in own]
        elif self.terms.private:
            contributions = self._handover.equalized(round.model, updates, asked, replies)
        else:
            contributions = self._handover.rebuilt(round, verdicts, replies, sent)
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
        before = aggregate and _sound(aggregate, round.model)
        with self._stage("purify", round.number):
            if self.watching:
                vouched = not verdicts or any(each.accepted for each in verdicts.values())
                repair = self._observe(replace(round, enforced=False), before, passed, vouched)
                model = before or round.model
            else:
                repair, model = self._enforce(round, before, passed)
        after, keys, repaired = repair.weights, self.bench.parameter_keys, False
        if before and after and (repaired := any(after[key] is not before[key] for key in keys)):
            self.journal.latest_repair = Repaired(round.number, before, after, repair.removed)
        self.record = RoundRecord(
            round.number,
            verdicts,
            after is not None,
            repair.evidence,
            self._seconds,
            {},
            repaired,
            repair.removed if repaired else (),
            repair.model,
            self.defense.false_alarms(),
            self.watching,
            {node: self.names[node] for node in verdicts if node in self.names},
        )
        self.books.model = model if model is round.model else _sound(model, round.model)
        self.journal.add(self.record, self.books.model)
        self._seconds = {}
        for node, verdict in sorted(self.record.rejected.items()):
            verb = "rejected" if node in self.record.left_out else "would reject"
            _log.info("Sepal %s %s: %s", verb, label(node, self.names), verdict.reason)
        if after is None:
            _log.warning("Sepal keeps the global model: %s", self.record.why_unchanged())
        return None if model is round.model else self.books.model

    def evaluate(self, asked: Collection[int], replies: Mapping[int, Reply]) -> dict[int, Metrics]:
        """Return the usable evaluation replies. `record.evaluation` names what was wrong."""
        usable, faults = {}, {}
        for node in sorted(node for node in asked if not self.shuns(node)):
            try:
                replies.get(node, _SILENCE).check([self.terms.count])
                usable[node] = replies[node].metrics
            except MalformedError as fault:
                faults[node] = str(fault)
        evened = self._handover.evened(list(usable.values()), [self.terms.count])
        for node, (metrics, replaced) in zip(usable, evened, strict=True):
            usable[node] = metrics
            if replaced:
                faults[node] = f"missing or unusable metrics were replaced: {replaced[:5]}"
        for node, reason in faults.items():
            _log.info("Sepal screened the evaluation of %s: %s", label(node, self.names), reason)
        if self.record:
            self.record = replace(self.record, evaluation=faults)
        return usable

    @contextmanager
    def _stage(self, name: str, number: int) -> Iterator[None]:
        started = time.perf_counter()
        with seeded(self.secret, name, number), with_gradients():
            yield
        self._seconds[name] = self._seconds.get(name, 0.0) + time.perf_counter() - started

    def _decide(self, round: Round) -> tuple[Round, dict[int, Verdict]]:
        """Return the round with its updates as they count, and a verdict on each that was sent."""
        if not isinstance(self.defense, BoundedDefense):
            claims = bound_claims([update.examples for update in round.updates], self._claim_limit)
            counted = [replace(u, examples=n) for u, n in zip(round.updates, claims, strict=True)]
            round = replace(round, updates=counted)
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

    def _enforce(
        self, round: Round, aggregate: Weights | None, passed: Sequence[Update]
    ) -> tuple[Repair, Weights]:
        """Return the repair and the next model. Orders need no aggregate to take effect."""
        books, repair = self.books, _NOT_FINITE if aggregate else Repair(None)
        if aggregate and _finite(aggregate):
            books.enter(round, passed, aggregate)
            orders, obeyed = books.obey(aggregate)
            repair = self._purify(round, obeyed)
            if repair.weights:
                books.close(aggregate, repair.weights)
                return replace(repair, evidence={**repair.evidence, **orders}), repair.weights
        if aggregate:
            books.refuse()
        orders, obeyed = books.obey(round.model)
        books.close(round.model, obeyed)
        return replace(repair, evidence={**repair.evidence, **orders}), obeyed

    def _observe(
        self, round: Round, aggregate: Weights | None, passed: Sequence[Update], vouched: bool
    ) -> Repair:
        """Return what the defense found in the aggregate, which stays as it is.

        As ever, it purifies only if it has `vouched` for an update.
        """
        if not (aggregate and _finite(aggregate)):
            return Repair(aggregate)
        self.books.enter(round, passed, aggregate)
        repair = self._purify(round, aggregate) if vouched else Repair(aggregate)
        self.books.account.undo_retractions()
        self.books.account.settle()
        found, proposed = repair.model, repair.weights or {}
        if found == ModelStatus.BACKDOOR_REMOVED:
            found = ModelStatus.BACKDOOR_FOUND
        elif found == ModelStatus.NONE_FOUND and any(
            proposed.get(key) is not value for key, value in aggregate.items()
        ):
            found = ModelStatus.NOT_EXAMINED  # what it examined is not what goes on
        evidence = {f"proposed-{key}": value for key, value in repair.evidence.items()}
        return Repair(aggregate, evidence, model=found)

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
            if self.shuns(node):
                dropped[node] = _BANNED
                continue
            try:
                reply.check([self.terms.count, *self.terms.positive])
                updates.append(Update(node, reply.weights(model), reply.metrics[self.terms.count]))
            except MalformedError as fault:
                kind = VerdictKind.ABSENT if reply.absent else VerdictKind.MALFORMED
                dropped[node] = Verdict(False, str(fault), kind=kind)
        # Neither node ids nor the order of arrival may change the result.
        updates.sort(key=lambda u: ([replies[u.node].arrays[key] for key in model], u.examples))
        return updates, dropped


_SILENCE = Reply(fault="no reply", absent=True)
_BANNED = Verdict(False, "banned by the operator", kind=VerdictKind.BANNED)
_NOT_FINITE = Repair(None, {"refused": "the new model has weights that are not finite"})


def _finite(weights: Weights) -> bool:
    return all(np.isfinite(value.numpy()).all() for value in weights.values())


def _sound(weights: Weights, model: Weights) -> Weights:
    """Undo what strategies do to dtypes, and server optimizers and noise to variances."""
    return {
        key: torch.where(value < 0, model[key], value) if is_variance(key) else value
        for key, value in conform(weights, model).items()
    }
