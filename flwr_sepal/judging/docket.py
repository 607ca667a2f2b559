"""The standing charges, and the nodes on probation."""

from collections.abc import Iterable

from flwr_sepal.judging.charges import Charge
from flwr_sepal.judging.examiner import Examiner
from flwr_sepal.judging.ledger import Entry, Ledger, Page

_MOST_CHARGES = 24
_HEARING_PAGES = 5
_LEEWAY = 1.4
_ENOUGH_TO_REFUTE = 20
_TAINT = 0.4  # once a node is convicted, weaker evidence counts against its updates


def _stands(charge: Charge) -> bool:
    """A standing charge is dropped only once it clearly fails, on more than a few updates."""
    if len(charge.gains) < _ENOUGH_TO_REFUTE:
        return any(map(charge.convicts, charge.gains))
    return charge.holds(_LEEWAY)


class Docket:
    """`probation` maps each convicted node to the clean updates that it still has to send."""

    def __init__(self, examiner: Examiner, ledger: Ledger, sentence: int) -> None:
        self.examiner, self.ledger, self.sentence = examiner, ledger, sentence
        self.charges: list[Charge] = []
        self.probation: dict[int, int] = {}

    def review(self, page: Page) -> None:
        """File a new page, replay every charge on it, and drop those that no longer hold.

        A node that no standing charge convicts goes free.
        """
        self.ledger.add(page)
        oldest = self.ledger.pages[0].number
        replayed = self.examiner.replay(page, [charge.shift for charge in self.charges])
        for charge, gains in zip(self.charges, replayed, strict=True):
            charge.gains = {
                e: gain for e, gain in charge.gains.items() if e.round >= oldest
            } | gains
        self.charges = [charge for charge in self.charges if _stands(charge)]
        accused = {entry.node for entry in self.ledger.entries if self.strongest(entry)}
        self.probation = {node: left for node, left in self.probation.items() if node in accused}

    def hear(self, charges: Iterable[Charge]) -> None:
        """Try charges on the latest pages. One that holds is replayed on all, and convicts."""
        pages = self.ledger.pages
        for charge in charges:
            self._replay(charge, pages[-_HEARING_PAGES:])
            if charge.holds():
                self._replay(charge, pages[:-_HEARING_PAGES])
                self.charges = [*self.charges, charge][-_MOST_CHARGES:]
                self.probation |= {
                    e.node: self.sentence for e in charge.gains if charge.convicts(e)
                }

    def strongest(self, entry: Entry) -> Charge | None:
        """Return the charge that convicts an update most clearly, if any does."""
        convicting = (charge for charge in self.charges if charge.convicts(entry))
        return max(convicting, key=lambda charge: charge.score(entry), default=None)

    def serve(self, entry: Entry) -> bool:
        """Tell whether an update's node is on probation, and count the update if it is clean."""
        if entry.node not in self.probation:
            return False
        self.probation[entry.node] -= not self._reacts(entry)
        if not self.probation[entry.node]:
            del self.probation[entry.node]
        return True

    def tainted(self) -> list[Entry]:
        """List convicted nodes' updates that are in the global model and react to a trigger."""
        counted = (entry for entry in self.ledger.entries if entry.share)
        return [entry for entry in counted if entry.node in self.probation and self._reacts(entry)]

    def _reacts(self, entry: Entry) -> bool:
        return any(charge.reaches(entry, _TAINT) for charge in self.charges)

    def _replay(self, charge: Charge, pages: Iterable[Page]) -> None:
        for page in pages:
            charge.gains |= self.examiner.replay(page, [charge.shift])[0]
