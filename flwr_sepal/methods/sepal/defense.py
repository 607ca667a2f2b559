"""Sepal's own defense: find the pattern that only some nodes teach, exclude them, take it out."""

import json
import math
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import PositiveInt, PrivateAttr

from flwr_sepal.defense import ModelStatus, Removed, Repair, Round, Verdict, Workbench
from flwr_sepal.defense.bounds import BoundedDefense
from flwr_sepal.inspection.subject import Subject
from flwr_sepal.methods.sepal import scorer, verdicts
from flwr_sepal.methods.sepal.audit import MOST_IMAGES, Accusations, Audit
from flwr_sepal.methods.sepal.cases import Case
from flwr_sepal.methods.sepal.history import Entry, Profiles, entries_of
from flwr_sepal.methods.sepal.migration import upgraded
from flwr_sepal.methods.sepal.probing import Probing
from flwr_sepal.methods.sepal.removal import retract
from flwr_sepal.methods.sepal.suspicion import Suspicion, Suspicions
from flwr_sepal.nn.engine import Engine
from flwr_sepal.nn.images import Examples
from flwr_sepal.nn.weights import Weights
from flwr_sepal.options import Fraction

FALSE_ALARMS = Path(__file__).with_name("false-alarms.json")
"""Written by ``python -m benchmarks.population fit``, from the published held-out runs."""

_FEWEST_SEARCHES, _OPENING_ROUNDS = 2, 3
_OBEYED = 0.5  # the share of the probes that a trigger sends to its class
_EXCLUDED_CHANCE = 0.05
_MOST_EXCLUDED = 0.85  # of the nodes; the threat model allows 80% attackers


@cache
def _false_alarms() -> tuple[int, int]:
    excluding, tried = json.loads(FALSE_ALARMS.read_bytes())
    return excluding, tried


class Sepal(BoundedDefense):
    """Needs no honest majority, no data at the server and no change to clients.

    docs/defenses.md explains each step, and what still gets through.
    """

    searched: Fraction = 0.2
    """The share of a round's nodes that is searched for a new trigger, and at least two."""
    probation: PositiveInt = 3
    """The most clean updates that an excluded node must send before it counts again."""
    remembered_rounds: PositiveInt = 10
    """Rounds of updates that are kept as evidence."""
    memory: PositiveInt = 1024
    """MiB that those may take while they are measured. The latest round is always kept."""
    retraction: bool = True
    """Take what excluded nodes have taught out of the global model."""
    steering: bool = True
    """Sample excluded nodes rarely."""
    use_clean_data: bool = True
    """Probe with the server's clean data, if there is any."""
    audit: bool = True
    """With clean data, scan each new global model."""
    unlearning: bool = True
    """Purify a global model in which the audit finds a backdoor."""

    rebuilt = ("_engine", "_clean", "_size", "_profiles")
    _engine: Engine = PrivateAttr()
    _clean: Examples | None = PrivateAttr(None)
    _size: int = PrivateAttr(0)
    _profiles: Profiles | None = PrivateAttr(None)
    _entries: list[Entry] = PrivateAttr(default_factory=list)
    _suspicions: Suspicions = PrivateAttr(default_factory=Suspicions)
    _cases: list[Case] = PrivateAttr(default_factory=list)
    _audit: Audit = PrivateAttr(default_factory=Audit)
    _known: list[int] = PrivateAttr(default_factory=list)
    _cleared: list[int] = PrivateAttr(default_factory=list)

    @property
    def retracts(self) -> bool:
        return self.retraction

    @property
    def _excluded(self) -> set[int]:
        return {node for case in self._cases for node in case.strikes}

    def false_alarms(self) -> tuple[int, int] | None:
        return _false_alarms()

    def prepare(self, bench: Workbench) -> None:
        super().prepare(bench)
        weights = bench.classifier.weights
        self._size = sum(weights[key].numel() for key in bench.parameter_keys)
        self._engine = Engine(bench.classifier)
        self._clean = bench.clean_data if self.use_clean_data else None
        self._entries, self._suspicions, self._cases = [], Suspicions(), []
        self._audit, self._known, self._cleared = Audit(), [], []

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(upgraded(state, self._size))

    def pardon(self, node: int) -> None:
        super().pardon(node)
        self._entries = [entry for entry in self._entries if entry.node != node]
        self._suspicions.forget([node])
        for case in self._cases:
            case.strikes.pop(node, None)
            case.since.pop(node, None)
        self._cases = [case for case in self._cases if case.strikes]

    def preferences(self, nodes: Sequence[int]) -> list[float] | None:
        if not (self.steering and (excluded := self._excluded)):
            return None
        return [_EXCLUDED_CHANCE if node in excluded else 1.0 for node in nodes]

    def judge(self, round: Round) -> list[Verdict]:
        self.remember(round)
        probing = Probing(round, self._engine, self._clean)
        profiles = Profiles(self._entries, probing.classifier.device)
        before = self._excluded
        rulings = [self._rule(case, probing, profiles) for case in list(self._cases)]
        served = before - self._excluded  # the updates that excluded them are spent as evidence
        self._entries = [entry for entry in self._entries if entry.node not in served]
        for each in self._investigate(round, probing, profiles):
            if self._confirmed(each) and self._excluded.isdisjoint(each.lead.nodes):
                self._cases.append(case := Case.of(each.lead, profiles, self.probation))
                rulings.append(self._rule(case, probing, profiles))
        self._suspicions.forget(list(self._excluded))
        rulings += [
            dict.fromkeys(each.lead.nodes, verdicts.suspected(each.lead.trigger))
            for each in self._suspicions.followed
            if each.evidence >= scorer.shipped().suspect
        ]
        self._profiles = profiles if self._cases else None
        about = [[each[u.node] for each in rulings if u.node in each] for u in round.updates]
        return [max(given, key=verdicts.gravity, default=Verdict()) for given in about]

    def remember(self, round: Round) -> None:
        """Keep a round's updates as evidence, and forget the oldest."""
        new = entries_of(round)
        kept = [e for e in self._entries if 0 < round.number - e.round < self.remembered_rounds]
        # Each is held in 16 bits, and once more in 32 while it is measured.
        room = (self.memory << 20) // (6 * self._size) - len(new)
        self._entries = [*kept[max(0, len(kept) - room) :], *new]
        self._known = list(dict.fromkeys([*self._known, *(entry.node for entry in new)]))

    def _investigate(self, round: Round, probing: Probing, profiles: Profiles) -> list[Suspicion]:
        """Look for a new trigger among the free nodes. Returns the leads, the strongest first."""
        excluded = self._excluded
        free = [entry for entry in self._entries if entry.node not in excluded]
        if len({entry.node for entry in free}) < 2 or free[-1].round != round.number:
            return []
        searches = max(_FEWEST_SEARCHES, math.ceil(self.searched * len(round.updates)))
        searches *= 2 if round.number <= _OPENING_ROUNDS else 1
        among = (
            profiles
            if len(free) == len(profiles.entries)
            else Profiles(free, probing.classifier.device)
        )
        measured = self._suspicions.update(probing, among, scorer.shipped(), searches)
        return sorted(measured, key=lambda each: -each.evidence)

    def _confirmed(self, each: Suspicion) -> bool:
        """A lead must repeat on a fresh round. To exclude most nodes, the model must obey it,
        or have shown the audit that backdoor before it was unlearned.

        Where scans alone have confirmed a backdoor to its class, suspicion is enough.
        """
        fitted, lead = scorer.shipped(), each.lead
        if each.earlier is None or each.earlier < fitted.repeat:
            return False
        audited = self._audit.about(lead.trigger.target)
        if any(backdoor.scanned for backdoor in audited):
            return each.evidence >= fitted.suspect
        majority = 2 * len(lead.nodes) > len(self._known)
        obeyed = lead.features["model-obedience"] >= _OBEYED or bool(audited)
        return each.evidence >= fitted.exclude and (obeyed or not majority)

    def _rule(self, case: Case, probing: Probing, profiles: Profiles) -> dict[int, Verdict]:
        """Judge the round by a confirmed trigger. One that nearly every node teaches is an
        ordinary feature after all, and its nodes are cleared."""
        judged = case.judge(probing, profiles, self.probation, self._excluded)
        ordinary = case.ordinary or len(self._excluded) > _MOST_EXCLUDED * len(self._known)
        if ordinary or not case.strikes:
            self._cases.remove(case)
        if not ordinary:
            return judged
        self._cleared += [n for n in case.since if all(n not in c.since for c in self._cases)]
        return {}

    def purify(self, round: Round, aggregate: Weights) -> Repair:
        retracted = self._settle(round, aggregate)
        if not (self.audit and self._clean):
            return retracted
        weights = retracted.weights or aggregate
        classifier = round.bench.classifier.load(weights)
        subject = Subject(classifier, self._engine, self._clean.sample(MOST_IMAGES))
        suspected = [
            each.lead.trigger
            for each in self._suspicions.followed
            if each.earlier is not None and each.evidence >= scorer.shipped().suspect
        ]
        accusations = Accusations(suspected, [case.trigger for case in self._cases])
        unlearning = self.unlearning and round.enforced
        audited = self._audit.run(round.number, weights, subject, accusations, unlearning)
        found = audited.model in (ModelStatus.BACKDOOR_FOUND, ModelStatus.BACKDOOR_REMOVED)
        status = retracted.model if retracted.removed and not found else audited.model
        evidence = {**retracted.evidence, **audited.evidence}
        return Repair(audited.weights, evidence, [*retracted.removed, *audited.removed], status)

    def _settle(self, round: Round, weights: Weights) -> Repair:
        """Give cleared nodes their updates back, and retract those of excluded nodes."""
        returned = round.account.lots(self._cleared)
        returned = [lot for lot in returned if lot.kept < 1]
        weights, self._cleared = round.account.give_back(weights, returned), []
        profiles, self._profiles = self._profiles, None
        retracted, removed = 0, []
        for case in self._cases:
            if not (self.retraction and profiles):
                break
            bystanders = profiles.of(case.bystanders)
            weights, count = retract(round, weights, case, bystanders, self._excluded)
            trigger, retracted = case.trigger, retracted + count
            removed += [Removed(trigger.target, trigger.picture(), trigger.stamp)] if count else []
        evidence: dict[str, Any] = {"excluded": sorted(self._excluded)} if self._cases else {}
        counts = {"updates-retracted": retracted, "updates-given-back": len(returned)}
        evidence |= {name: count for name, count in counts.items() if count}
        status = ModelStatus.BACKDOOR_REMOVED if removed else ModelStatus.NOT_EXAMINED
        return Repair(weights, evidence, removed, status)
