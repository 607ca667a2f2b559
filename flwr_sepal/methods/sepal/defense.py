"""Sepal's own defense: cross-examine updates with recovered triggers, and retract what got in."""

import math
from collections.abc import Iterator, Sequence
from statistics import median

import torch
from pydantic import PositiveInt, PrivateAttr
from torch import Tensor

from flwr_sepal.defense import Removed, Repair, Round, Verdict, Workbench
from flwr_sepal.defense.bounds import BoundedDefense
from flwr_sepal.methods.sepal.charges import Charge
from flwr_sepal.methods.sepal.docket import Docket
from flwr_sepal.methods.sepal.examiner import Examiner
from flwr_sepal.methods.sepal.leads import OPENING_ROUNDS, Inquiry
from flwr_sepal.methods.sepal.ledger import Entry, Ledger, contribution
from flwr_sepal.nn.weights import Weights
from flwr_sepal.options import Fraction
from flwr_sepal.repair.repairs import Repairs
from flwr_sepal.triggers.shifts import BROAD, CLASSWISE, FINE

_OVERSIZED = 2.0  # times the round's median norm
_CONVICTS_CHANCE = 0.05
_WORTH_REFINING = -0.6
_MOST_LEADS = 24  # from single updates, in a round; this keeps replay linear in the updates


def _promise(lead: Charge) -> float:
    return lead.shift.gain * lead.shift.concentration if lead.shift.target is not None else math.inf


class Sepal(BoundedDefense):
    """Needs no honest majority, no data at the server and no change to clients.

    docs/defenses.md explains each step, and what still gets through.
    """

    searched: Fraction = 0.2
    """The share of a round's updates that is searched. What is found is replayed on all."""
    probation: PositiveInt = 3
    """Clean updates that a convicted node must send before it counts again."""
    remembered_rounds: PositiveInt = 30
    """Rounds of updates that are kept, to be judged again and retracted."""
    memory: PositiveInt = 1024
    """MiB that those may take. The latest round is always kept."""
    audit: bool = True
    """Also search what the global model is acquiring."""
    retraction: bool = True
    """Subtract convicted nodes' tainted updates from the global model."""
    unlearning: bool = True
    """Make the global model ignore convicted triggers that it still obeys."""
    steering: bool = True
    """Sample convicted nodes rarely."""
    use_clean_data: bool = True
    """Make and check repairs on the server's clean data, if there is any."""
    vaccinate: bool = False
    """Send convicted triggers to the nodes. Those that call `receive_vaccine` unlearn them."""

    rebuilt = ("_examiner",)
    _examiner: Examiner = PrivateAttr()
    _searched_in: dict[int, int] = PrivateAttr(default_factory=dict)
    _docket: Docket = PrivateAttr()

    @property
    def sends_data(self) -> bool:
        return self.vaccinate

    def prepare(self, bench: Workbench) -> None:
        super().prepare(bench)
        ledger = Ledger(self.remembered_rounds, self.memory << 20)
        self._examiner = Examiner(bench, bench.clean_data if self.use_clean_data else None)
        self._docket = Docket(ledger, self.probation)

    def vaccine(self) -> Tensor | None:
        patterns = [charge.shift.pattern for charge in self._docket.charges]
        return torch.stack(patterns) if self.vaccinate and patterns else None

    def preferences(self, nodes: Sequence[int]) -> list[float] | None:
        if not (self.steering and self._docket.probation):
            return None
        return [_CONVICTS_CHANCE if node in self._docket.probation else 1.0 for node in nodes]

    def judge(self, round: Round) -> list[Verdict]:
        docket = self._docket
        docket.ledger.make_room(len(round.updates) * sum(v.nbytes for v in round.model.values()))
        changes = [round.change(update.weights) for update in round.updates]
        norms = torch.stack([change.norm() for change in changes])
        norms /= torch.tensor([update.shortened for update in round.updates])
        typical = float(norms.median())
        page = self._examiner.open_page(round, changes)
        oversized, examples = [], median(update.examples for update in round.updates)
        for entry, update, norm in zip(page.entries, round.updates, norms, strict=True):
            if norm > _OVERSIZED * typical:
                oversized.append(entry)
                entry.inflated = bool(norm / typical > 1.5 * update.examples / examples)
        docket.review(self._examiner, page)
        self._investigate(page.entries, oversized)

        verdicts = [self._rule(entry) for entry in page.entries]
        claims = [u.examples * v.accepted for u, v in zip(round.updates, verdicts, strict=True)]
        for entry, claim in zip(page.entries, claims, strict=True):
            entry.share = claim / sum(claims) if claim else 0.0
        return verdicts

    def _investigate(self, entries: Sequence[Entry], oversized: Sequence[Entry]) -> None:
        docket, examiner = self._docket, self._examiner
        suspects = [e for e in entries if not (e.node in docket.probation or docket.strongest(e))]
        if not suspects:
            return
        inquiry = Inquiry(examiner, docket.ledger.pages, suspects)
        leads = sorted(self._search_some(inquiry, len(entries), oversized), key=_promise)
        leads = [*leads[-_MOST_LEADS:], *inquiry.blocks()]
        leads += inquiry.drift() if self.audit else ()
        docket.hear(examiner, leads)
        best = max(leads, key=lambda lead: lead.suspicion)
        if best.suspicion >= _WORTH_REFINING:
            docket.hear(examiner, list(inquiry.refinements(best)))

    def _search_some(
        self, inquiry: Inquiry, updates: int, oversized: Sequence[Entry]
    ) -> Iterator[Charge]:
        """Search every oversized update, then those whose nodes have gone unsearched longest."""
        number = inquiry.pages[-1].number
        queue = [inquiry.suspects[index] for index in torch.randperm(len(inquiry.suspects))]
        queue.sort(key=lambda e: (e not in oversized, self._searched_in.get(e.node, 0)))
        count = max(2, math.ceil(self.searched * updates))
        places = {FINE: [*range(3 * count)], CLASSWISE: [0, 1], BROAD: [2 % len(queue)]}
        if number > OPENING_ROUNDS:
            places = {FINE: [*range(count)], CLASSWISE: [], BROAD: []}
            places[BROAD if number % 2 else CLASSWISE] = [count % len(queue)]
        for family, wanted in places.items():
            chosen = [e for place, e in enumerate(queue) if place in wanted or e in oversized]
            self._searched_in |= {entry.node: number for entry in chosen}
            yield from inquiry.in_updates(chosen, family)

    def _rule(self, entry: Entry) -> Verdict:
        docket = self._docket
        if charge := docket.strongest(entry):
            reason = f"reacts to {charge}"
        elif docket.serve(entry):
            charge = docket.accuser(entry.node)
            reason = f"on probation for {charge}"
        else:
            scores = (charge.score(entry.key) for charge in docket.charges)
            return Verdict(score=max(scores, default=None))
        shift = charge.shift
        return Verdict(False, reason, charge.score(entry.key), shift.target, shift.picture())

    def purify(self, round: Round, aggregate: Weights) -> Repair:
        docket, examiner, page = self._docket, self._examiner, self._docket.ledger.pages[-1]
        step, mean = round.change(aggregate), contribution(page.entries, page.entries[0].change)
        if (step - mean[: len(step)]).norm() > 0.5 * step.norm():
            for entry in page.entries:  # the inner strategy is no weighted mean
                entry.share = 0.0
        repairs = Repairs(aggregate, examiner.subject, examiner.reference, examiner.clean)

        tainted = [entry for entry in docket.tainted() if entry.share and self.retraction]
        debt = contribution(tainted, mean)[: len(step)]
        part = repairs.retract(debt) if tainted else 0.0
        for entry in tainted:  # the rest waits for later rounds
            entry.share *= 1 - part

        standing = docket.proven() if self.unlearning else []
        obeyed = examiner.obeyed(repairs.weights, page, standing)
        evidence = {
            "charges": [
                f"{charge} (suspicion {charge.suspicion:.1f})" for charge in docket.charges
            ],
            "convicts": sorted(docket.probation),
            "updates-retracted": len(tainted),
            "share-subtracted": part,
            "triggers-unlearned": repairs.unlearn(obeyed),
        }
        aimed_at = [charge.shift for charge in docket.proven()] if part else obeyed
        removed = [Removed(shift.target, shift.picture(), shift.stamp) for shift in aimed_at]
        return Repair(repairs.weights, evidence, removed)  # type: ignore[arg-type]
