"""Sepal's own defense: cross-examine updates with recovered triggers, and retract what got in."""

from collections.abc import Sequence

import torch
from pydantic import PositiveFloat, PositiveInt, PrivateAttr
from torch import Tensor

from flwr_sepal.defense import Defense, Repair, Round, Verdict, Workbench
from flwr_sepal.judging.audit import drift_charges, opening_charges
from flwr_sepal.judging.charges import lone_charges, shared_charges
from flwr_sepal.judging.clipping import clipped
from flwr_sepal.judging.docket import Docket
from flwr_sepal.judging.examiner import Examiner, statistics_quantile
from flwr_sepal.judging.ledger import Entry, Ledger, contribution
from flwr_sepal.purification.retraction import retract
from flwr_sepal.search.shifts import BROAD, CLASSWISE, FINE, Family
from flwr_sepal.weights import Weights, flatten, unflatten

_OVERSIZED = 2.0  # times the round's median norm
_CONVICTS_CHANCE = 0.05


def _families(number: int, oversized: bool) -> list[Family]:
    """Choose what to search an update for. In round 1 only patches can be told from features."""
    return [FINE] if number == 1 else [FINE, CLASSWISE, *([BROAD] if oversized else [])]


class Sepal(Defense):
    """Needs no honest majority, no data at the server and no change to clients.

    docs/defenses.md explains each step, and what still gets through.
    """

    clip: PositiveFloat = 1.25
    """Shorten each update to this many times the round's median norm."""
    probation: PositiveInt = 3
    """Clean updates that a convicted node must send before it counts again."""
    remembered_rounds: PositiveInt = 30
    """Rounds of updates that are kept, to be judged again and retracted."""
    memory: PositiveInt = 1024
    """MiB that those may take. The latest round is always kept."""
    audit: bool = True
    """Search what the global model acquires in round 1, and over several rounds."""
    retraction: bool = True
    """Subtract convicted nodes' tainted updates from the global model."""
    steering: bool = True
    """Sample convicted nodes rarely."""

    _docket: Docket = PrivateAttr()
    _debt: Tensor = PrivateAttr(default_factory=lambda: torch.zeros(()))

    def prepare(self, bench: Workbench) -> None:
        ledger = Ledger(self.remembered_rounds, self.memory << 20)
        self._docket = Docket(Examiner(bench), ledger, self.probation)

    def preferences(self, nodes: Sequence[int]) -> list[float] | None:
        if not (self.steering and self._docket.probation):
            return None
        return [_CONVICTS_CHANCE if node in self._docket.probation else 1.0 for node in nodes]

    def judge(self, round: Round) -> list[Verdict]:
        docket, norms = self._docket, round.changes.norm(dim=1)
        typical = float(norms.median())
        bounded = [clipped(change, self.clip * typical) for change in round.changes]
        page = docket.examiner.open_page(
            round,
            [
                change * verdict.scale
                for change, verdict in zip(round.changes, bounded, strict=True)
            ],
            [_families(round.number, norm > _OVERSIZED * typical) for norm in norms.tolist()],
        )
        docket.review(page)
        for entry in page.entries:
            docket.hear(
                charge
                for charge in lone_charges(entry, page.entries)
                if not docket.strongest(entry)
            )
        suspects = [entry for entry in page.entries if not docket.strongest(entry)]
        docket.hear(shared_charges(suspects, docket.ledger.entries))
        if self.audit and round.number == 1:
            docket.hear(opening_charges(docket.examiner, page, suspects))

        verdicts = [self._rule(*pair) for pair in zip(page.entries, bounded, strict=True)]
        claims = [u.examples * v.accepted for u, v in zip(round.updates, verdicts, strict=True)]
        for entry, claim in zip(page.entries, claims, strict=True):
            entry.share = claim / sum(claims) if claim else 0.0
        return verdicts

    def _rule(self, entry: Entry, bounded: Verdict) -> Verdict:
        if charge := self._docket.strongest(entry):
            self._docket.probation[entry.node] = self.probation
            shift, reason = charge.shift, f"reacts to {charge}"
            return Verdict(False, reason, charge.score(entry), shift.target, shift.picture())
        if self._docket.serve(entry):
            return Verdict(False, "on probation since an earlier conviction")
        return bounded

    def purify(self, round: Round, aggregate: Weights) -> Repair:
        docket, examiner = self._docket, self._docket.examiner
        low, high = (statistics_quantile(round, level) for level in (0.25, 0.75))
        aggregate = aggregate | {key: aggregate[key].clamp(low[key], high[key]) for key in low}
        step, entries = round.change(aggregate), docket.ledger.pages[-1].entries
        if (step - contribution(entries, step)).norm() > 0.5 * step.norm():
            for entry in entries:  # the inner strategy is no weighted mean, so shares are unknown
                entry.share = 0.0
        struck = self._strike(step)
        if self.audit:
            self._audit(round, aggregate)
            struck += self._strike(step)
        part = 0.0
        if self._debt.any():
            models = examiner.subject, examiner.reference
            aggregate, part = retract(aggregate, self._debt, examiner.keys, *models)
            self._debt = (1 - part) * self._debt
        evidence = {
            "charges": [str(charge) for charge in docket.charges],
            "convicts": sorted(docket.probation),
            "updates-retracted": struck,
            "share-subtracted": part,
        }
        return Repair(aggregate, evidence)  # type: ignore[arg-type]

    def _strike(self, like: Tensor) -> int:
        """Add tainted updates to what is still to be subtracted, and return how many they are."""
        tainted = self._docket.tainted() if self.retraction else []
        self._debt = self._debt + contribution(tainted, like)
        for entry in tainted:
            entry.share = 0.0
        return len(tainted)

    def _audit(self, round: Round, aggregate: Weights) -> None:
        """Compare the model with itself less its recent updates: by turns, all that are kept and
        the last five rounds'. It runs every second round."""
        docket, keys = self._docket, round.bench.parameter_keys
        pages = [page for page in docket.ledger.pages if page.number > 1]
        if len(pages) < 3 or round.number % 2:
            return
        window = pages if round.number % 4 else pages[-5:]
        later = flatten(aggregate, keys) - self._debt
        earlier = later - contribution([entry for page in window for entry in page.entries], later)
        models = unflatten(later, aggregate, keys), unflatten(earlier, aggregate, keys)
        for family in (FINE, BROAD):
            found = docket.examiner.compare(*models, pages[-1].probes, family)
            docket.hear(drift_charges(found, pages[-1].entries))
