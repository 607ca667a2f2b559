"""Where to look for triggers: in single updates, in groups, and in the global model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from flwr_sepal.classifier import Classifier
from flwr_sepal.judging.charges import Charge, Ground
from flwr_sepal.judging.examiner import Examiner
from flwr_sepal.judging.ledger import Entry, Page, contribution
from flwr_sepal.search.blocks import scan_blocks
from flwr_sepal.search.shifts import BROAD, CLASSWISE, FINE, Family, search

OPENING_ROUNDS = 4
"""A model absorbs an easy trigger within these, so they are searched harder."""

_THOROUGH = ((10, 4, 3), (4, 8, 5))
_ONE_CLASS = ((1, 10, 6),)


def _mean(entries: Sequence[Entry]) -> Tensor:
    return torch.stack([entry.change for entry in entries]).mean(0)


@dataclass(frozen=True)
class Inquiry:
    """One round's search for leads. `suspects` are the new updates that nothing rejects yet."""

    examiner: Examiner
    pages: Sequence[Page]
    suspects: Sequence[Entry]

    def in_update(self, entry: Entry, family: Family) -> Charge:
        """Return the trigger to which an update reacts most beyond the global model."""
        page = self.pages[-1]
        best, *others = search(*self._models(page, entry.change), page.probes, family)
        if family is FINE:
            page.usual_gains += [shift.gain for shift in others]
        return Charge(best, Ground.UPDATE, [entry.key])

    def blocks(self) -> Iterator[Charge]:
        """Yield the rectangles to which one of the suspects reacts most."""
        page, examiner = self.pages[-1], self.examiner
        for index, shift in scan_blocks(
            lambda index: examiner.changed(page, self.suspects[index].change),
            len(self.suspects),
            examiner.reference.load(page.reference),
            page.probes.lookalikes,
        ):
            yield Charge(shift, Ground.BLOCK, [self.suspects[index].key])

    def drift(self) -> Iterator[Charge]:
        """Compare the model that the suspects would make with itself less its recent updates:
        by turns, those of three rounds and all that are kept. Rounds take turns at the kinds."""
        page, number = self.pages[-1], self.pages[-1].number
        if number == 1:
            return
        window = self.pages[-3:-1] if number % 4 < 2 or number == 2 else self.pages[1:-1]
        step = _mean(self.suspects)
        past = contribution((entry for earlier in window for entry in earlier.entries), step)
        subject, reference = self._models(page, step, -past)
        shifts, opening = [], number <= OPENING_ROUNDS
        if number % 2 == 0:
            shifts += search(subject, reference, page.probes, FINE, _THOROUGH)[:2]
        if number % 2 == 1 or opening:
            shifts += search(subject, reference, page.probes, CLASSWISE)
        if number % 3 == 0 or opening:
            shifts += search(subject, reference, page.probes, BROAD, _THOROUGH)[:2]
            reference.load(self.pages[0].reference)
            found = scan_blocks(lambda _: subject, 1, reference, page.probes.lookalikes)
            shifts += [shift for _, shift in found]
        yield from (Charge(shift, Ground.DRIFT, []) for shift in shifts)

    def refinements(self, lead: Charge) -> Iterator[Charge]:
        """Search again, in the updates that react most to a lead against those that react least.

        Both know the ordinary features, and averaging cancels what is peculiar to each, so the
        trigger comes out purer. They are taken from the round in which they differ most.
        """

        def gain(entry: Entry) -> float:
            return lead.reactions[entry.key].gain

        heard = [page for page in self.pages if page.entries[0].key in lead.reactions]
        page = max(heard, key=lambda p: max(map(gain, p.entries)) - min(map(gain, p.entries)))
        ranked = sorted(page.entries, key=gain)
        low, high = gain(ranked[0]), gain(ranked[-1])
        keen = [entry for entry in ranked[-3:] if gain(entry) - low >= (high - low) / 2]
        calm = [entry for entry in ranked[:3] if gain(entry) - low <= (high - low) / 3]
        models, target = self._models(page, _mean(keen), _mean(calm)), lead.shift.target
        for family in (CLASSWISE,) if target is None else (FINE, BROAD):
            (shift,) = search(*models, page.probes, family, _ONE_CLASS, target)
            yield Charge(shift, Ground.GROUP, [entry.key for entry in keen])

    def _models(
        self, page: Page, change: Tensor, other: Tensor | float = 0.0
    ) -> tuple[Classifier, Classifier]:
        examiner = self.examiner
        return examiner.changed(page, change), examiner.changed(page, other, examiner.reference)
