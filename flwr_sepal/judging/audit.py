"""Charges that come from the aggregate rather than from one update.

Honest training sharpens every class by about as much. A backdoor adds to one.
"""

from collections.abc import Iterator, Sequence

import torch

from flwr_sepal.judging.charges import Charge, Ground
from flwr_sepal.judging.examiner import Examiner
from flwr_sepal.judging.ledger import Entry, Page
from flwr_sepal.judging.shapes import is_patch, overlap
from flwr_sepal.search.shifts import BROAD, Shift

_BLOCK = 0.75  # the locality of a block


def _stands_out(shifts: Sequence[Shift], ratio: float) -> bool:
    return shifts[0].gain >= max(shifts[0].family.floor, ratio * shifts[1].gain)


def drift_charges(shifts: Sequence[Shift], peers: Sequence[Entry]) -> Iterator[Charge]:
    """Yield the strongest of a global model's new patterns if it is a patch or stands out."""
    patch = is_patch(shifts[0], peers)
    if _stands_out(shifts, 1.0 if patch else 1.5):
        yield Charge(shifts[0], Ground.DRIFT, patch=patch)


def opening_charges(examiner: Examiner, page: Page, entries: Sequence[Entry]) -> Iterator[Charge]:
    """Yield a large trigger that a majority is teaching in round 1.

    The model would absorb it at once, and later updates would no longer show it. Against random
    weights it comes out mixed with its class's ordinary features. So it is searched again against
    the updates that react least, which know those features and not the trigger.
    """
    if len(entries) < 4:
        return
    mean = examiner.weights(page, torch.stack([entry.change for entry in entries]).mean(0))
    found = examiner.compare(mean, page.reference, page.probes, BROAD)
    if not _stands_out(found, 1.3):
        return
    mixed = Charge(found[0], Ground.OPENING, examiner.replay(page, found[:1])[0])
    ranked = sorted(entries, key=mixed.score)
    keen = torch.stack([entry.change for entry in ranked[len(ranked) // 2 :]]).mean(0)
    purified = [
        examiner.compare(
            examiner.weights(page, keen),
            examiner.weights(page, entry.change),
            page.probes,
            BROAD,
            found[0].target,
        )[0]
        for entry in ranked[:3]
    ]
    best = max(purified, key=lambda shift: shift.locality)
    if best.locality >= _BLOCK and overlap(best, entries) <= 1.6:
        yield Charge(best, Ground.OPENING)
