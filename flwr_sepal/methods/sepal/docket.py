"""The standing charges, and the nodes on probation."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field, replace
from statistics import median

from flwr_sepal.methods.sepal.charges import Charge, Ground
from flwr_sepal.methods.sepal.examiner import Examiner
from flwr_sepal.methods.sepal.ledger import Entry, Ledger, Page

_HEARING_PAGES, _TELLING_ROUND = 3, 6
_MOST_CHARGES, _MOST_WATCHED = 24, 4
_KEPT_REACTIONS = 100  # the earliest outlive the ledger, since a charge rests on them
_WATCH_REACTIONS = 80
_MOST_CONVICTS = 0.85
_OLD_ROUNDS = 4
_TAINT = 0.4  # once a node is convicted, this score counts against its updates
_BLATANT = 1.5  # a retraction costs accuracy, so it needs one such score from the node
# Levels of suspicion. A charge stands from zero up.
_WORTH_WATCHING, _REFUTED, _PROVEN, _PLAIN = -0.8, -0.6, 0.4, 1.0
_AHEAD = 0.6


def _reacts(entry: Entry, charges: Sequence[Charge]) -> bool:
    return any(charge.score(entry.key) >= _TAINT for charge in charges)


def _faded(charge: Charge) -> bool:
    """Tell whether a charge was never plain, and would no longer be admitted."""
    return charge.suspicion < 0 and charge.peak < _PLAIN


def _stands(charge: Charge, charges: Sequence[Charge]) -> bool:
    """Suspicion fades once attackers are kept out, so a charge is held to its peak.

    Attackers who stop and start make a true charge fickle too. So the first that was proven, which
    no repair can have caused, is not asked that until it fades.
    """
    first = next((each for each in charges if each.peak >= _PROVEN), None)
    if (charge is first and not _faded(charge)) or charge.suspicion >= _PLAIN:
        return True
    rivals = (each for each in charges if each.shift.target == charge.shift.target)
    outdone = any(each.suspicion >= max(_PLAIN, charge.suspicion + _AHEAD) for each in rivals)
    refuted = charge.peak < _PROVEN and charge.suspicion < _REFUTED - charge.peak
    return not (outdone or refuted or charge.is_fickle())


@dataclass
class Docket:
    """`watched` holds the leads that nearly became charges. `probation` maps each convicted node
    to the clean updates that it still has to send."""

    ledger: Ledger
    sentence: int
    charges: list[Charge] = field(default_factory=list)
    watched: list[Charge] = field(default_factory=list)
    probation: dict[int, int] = field(default_factory=dict)

    def review(self, examiner: Examiner, page: Page) -> None:
        """File a new page, replay every charge on it, and drop those that it refutes.

        A node that no standing charge convicts goes free.
        """
        self.ledger.add(page)
        examiner.replay(page, self.charges)
        for charge in self.charges:
            for key in sorted(charge.reactions)[_KEPT_REACTIONS:]:
                if key[0] < self.ledger.pages[0].number:
                    del charge.reactions[key]
            charge.peak = max(charge.peak, charge.weigh())
        self.charges = [charge for charge in self.charges if _stands(charge, self.charges)]
        targets = list(dict.fromkeys(charge.shift.target for charge in self.charges))
        faded = all(charge.suspicion < 0 for charge in self.charges)
        if len(targets) > 1 and self._overreaches():
            self.charges = [c for c in self.charges if c.shift.target != targets[-1]]
        elif (len(self.charges) > 1 or faded) and self._overreaches():
            self.charges.remove(min(self.charges, key=lambda charge: charge.peak))
        guilty = [charge.guilty() for charge in self.charges]
        accused = {node for found in guilty for node in found}
        self.probation = {node: left for node, left in self.probation.items() if node in accused}
        for found in guilty:
            self.probation |= {n: self.sentence for n, last in found.items() if last == page.number}

    def hear(self, examiner: Examiner, fresh: Sequence[Charge]) -> None:
        """Try new and watched leads on the latest pages. One that holds is replayed on all."""
        latest = self.ledger.pages[-_HEARING_PAGES:]
        examiner.replay(latest[-1], [*self.watched, *fresh])
        # The audit's leads may be older than this round, and a small round shows too little.
        telling = len(latest[-1].entries) >= _TELLING_ROUND
        fresh = [c for c in fresh if c.ground is Ground.DRIFT or not (telling and c.is_hopeless())]
        leads = [*self.watched, *fresh]
        for page in latest:
            examiner.replay(page, leads)
        usual = [gain for page in latest for gain in page.usual_gains]
        for lead in fresh:
            lead.since, lead.usual_gain = latest[0].number, median(usual or [lead.usual_gain])
        for lead in sorted(leads, key=Charge.weigh, reverse=True):
            if self._holds(lead):
                for page in self.ledger.pages:
                    examiner.replay(page, [lead])
                lead.peak = max(0.0, lead.weigh())
                if lead.peak < _PLAIN + _AHEAD and self._is_old(lead):
                    continue
                self.charges = [*self.charges, lead][-_MOST_CHARGES:]
                self.probation |= dict.fromkeys(lead.guilty(), self.sentence)
        undecided = (
            lead
            for lead in sorted(leads, key=lambda lead: -lead.suspicion)
            if _WORTH_WATCHING <= lead.suspicion < _PLAIN and len(lead.reactions) < _WATCH_REACTIONS
        )
        self.watched = [lead for lead in undecided if lead not in self.charges][:_MOST_WATCHED]

    def proven(self) -> list[Charge]:
        """Return the best likeness of each target's trigger, if it is proven."""
        ranked = sorted(self.charges, key=lambda charge: charge.peak)
        return list({c.shift.target: c for c in ranked if c.peak >= _PROVEN}.values())

    def strongest(self, entry: Entry) -> Charge | None:
        """Return the charge that rejects an update most clearly, if any does."""
        rejecting = (charge for charge in self.charges if charge.rejects(entry.key))
        return max(rejecting, key=lambda charge: charge.score(entry.key), default=None)

    def accuser(self, node: int) -> Charge:
        """Return the charge that convicted a node on probation most recently."""
        return max(self.charges, key=lambda charge: charge.guilty().get(node, 0))

    def serve(self, entry: Entry) -> bool:
        """Tell whether an update's node is on probation, and count the update if it is clean."""
        if entry.node not in self.probation:
            return False
        self.probation[entry.node] -= not _reacts(entry, self.charges)
        if not self.probation[entry.node]:
            del self.probation[entry.node]
        return True

    def tainted(self) -> list[Entry]:
        """List the reacting updates of convicted nodes that have once reacted plainly."""
        return self._tainted(self.charges, self.probation.keys())

    def _tainted(self, charges: Sequence[Charge], convicts: Set[int]) -> list[Entry]:
        plain = {key[1] for c in charges for key in c.reactions if c.score(key) >= _BLATANT}
        nodes = convicts & plain
        return [e for e in self.ledger.entries if e.node in nodes and _reacts(e, charges)]

    def _is_old(self, lead: Charge) -> bool:
        """Tell whether the model has been learning a pattern for many rounds.

        A trigger is absorbed within a few, so this is nearly always an ordinary feature, and
        retracting it would undo much of the training.
        """
        taught = sum(entry.share > 0 for entry in self._tainted([lead], lead.guilty().keys()))
        return taught > _OLD_ROUNDS * max(10, len(self.ledger.pages[-1].entries))

    def _holds(self, lead: Charge) -> bool:
        """A lead must reject an update that nothing rejects yet.

        Beside standing charges it needs more. Honest nodes teach ordinary features better than
        attackers do, so it must also hold without the convicts as bystanders. And repairs make
        honest nodes relearn such features, so a lead must be plain, or for a known target and a
        better likeness than those that stand.
        """
        rejected = [entry for entry in self.ledger.entries if lead.rejects(entry.key)]
        if lead.suspicion < 0 or all(map(self.strongest, rejected)):
            return False
        if not self.charges:  # a group flatters any pattern, until a later round has tried it
            needed = _PROVEN if lead in self.watched else _PLAIN
            return lead.ground is not Ground.GROUP or lead.suspicion >= needed
        if len({entry.node for entry in rejected}) == 1:
            return lead.suspicion >= _PROVEN
        rivals = [each.suspicion for each in self.charges if each.shift.target == lead.shift.target]
        known = bool(rivals) and lead.suspicion >= min(_PLAIN, max(rivals))
        known = known or all(map(_faded, self.charges))
        flattered = lead.ground is Ground.GROUP and not rivals
        plain = lead.suspicion >= _PLAIN + (_AHEAD if flattered else 0)
        convicts = {key for key in lead.reactions if key[1] in self.probation}
        return known + plain + (replace(lead).weigh(convicts) >= 0) >= 2

    def _overreaches(self) -> bool:
        """Tell whether the charges convict more nodes than the threat model allows."""
        nodes = {entry.node for entry in self.ledger.entries}
        guilty = {node for charge in self.charges for node in charge.guilty()}
        return len(nodes) >= 10 and len(guilty & nodes) > _MOST_CONVICTS * len(nodes)
