"""Where to look for triggers: in single updates, in groups, and in the global model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from flwr_sepal.methods.sepal.charges import Charge, Ground
from flwr_sepal.methods.sepal.examiner import Examiner
from flwr_sepal.methods.sepal.ledger import Entry, Page, contribution, mean_change
from flwr_sepal.nn.engine import Panel
from flwr_sepal.triggers.blocks import scan_blocks
from flwr_sepal.triggers.shifts import BROAD, CLASSWISE, FINE, Family, search, search_each

OPENING_ROUNDS = 4
"""A model absorbs an easy trigger within these, so they are searched harder."""

_THOROUGH = ((10, 4, 3), (4, 8, 5))
_ONE_CLASS = ((1, 10, 6),)
_AUDITS = (FINE, CLASSWISE, FINE, BROAD)
_AUDITS_OF_ALL = (2, 3, 5, 6)  # of each eight rounds, which gives every kind both spans


def _mean(entries: Sequence[Entry]) -> Tensor:
    return mean_change([entry.change for entry in entries])


@dataclass(frozen=True)
class Inquiry:
    """One round's search for leads. `suspects` are the new updates that nothing rejects yet."""

    examiner: Examiner
    pages: Sequence[Page]
    suspects: Sequence[Entry]

    def in_updates(self, entries: Sequence[Entry], family: Family) -> Iterator[Charge]:
        """Yield the trigger to which each update reacts most beyond the global model."""
        page, examiner = self.pages[-1], self.examiner
        if not entries:
            return
        reference = examiner.changed(page)
        found = (
            shifts
            for panel in examiner.panels(page, entries, family.images_a_step)
            for shifts in search_each(panel, reference, page.probes, family)
        )
        for entry, (best, *others) in zip(entries, found, strict=True):
            if family is FINE:
                page.usual_gains += [shift.gain for shift in others]
            yield Charge(best, Ground.UPDATE, [entry.key])

    def blocks(self) -> Iterator[Charge]:
        """Yield the rectangles to which one of the suspects reacts most."""
        page, examiner = self.pages[-1], self.examiner
        for index, shift in scan_blocks(
            examiner.panels(page, self.suspects, 1),
            lambda index: examiner.changed(page, self.suspects[index].change),
            examiner.changed(page),
            page.probes.lookalikes,
        ):
            yield Charge(shift, Ground.BLOCK, [self.suspects[index].key])

    def drift(self) -> Iterator[Charge]:
        """Compare the model that the suspects would make with itself less its recent updates:
        by turns, those of three rounds and all that are kept. Rounds take turns at the kinds."""
        page, number = self.pages[-1], self.pages[-1].number
        if number == 1:
            return
        window = (
            self.pages[1:-1] if number % 8 in _AUDITS_OF_ALL and number > 2 else self.pages[-3:-1]
        )
        step = _mean(self.suspects)
        past = contribution((entry for earlier in window for entry in earlier.entries), step)
        subject, reference = (self.examiner.changed(page, change) for change in (step, -past))
        shifts, turn, opening = [], _AUDITS[number % 4], number <= OPENING_ROUNDS
        if turn is FINE:
            shifts += search(subject, reference, page.probes, FINE, _THOROUGH)[:2]
        if turn is CLASSWISE or opening:
            shifts += search(subject, reference, page.probes, CLASSWISE)
        if turn is BROAD or opening:
            shifts += search(subject, reference, page.probes, BROAD, _THOROUGH)[:2]
            oldest, images = self.examiner.changed(self.pages[0]), page.probes.lookalikes
            found = scan_blocks([Panel.of([subject])], lambda _: subject, oldest, images)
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
        subject, reference = (self.examiner.changed(page, _mean(group)) for group in (keen, calm))
        target = lead.shift.target
        for family in (CLASSWISE,) if target is None else (FINE, BROAD):
            (shift,) = search(subject, reference, page.probes, family, _ONE_CLASS, target)
            yield Charge(shift, Ground.GROUP, [entry.key for entry in keen])
