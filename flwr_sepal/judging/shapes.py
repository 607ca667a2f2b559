"""Tell a trigger from an ordinary feature by its shape and its place.

What is ordinary depends on the data: a handwritten stroke is as compact as a patch. So a pattern is
compared with those that the same round's updates hold for other classes.
"""

from collections.abc import Sequence
from statistics import median

import torch
from torch.nn import functional

from flwr_sepal.judging.ledger import Entry
from flwr_sepal.search.shifts import FINE, Shift

PATCH_CONCENTRATION = 0.76


def _ordinary(shift: Shift, peers: Sequence[Entry]) -> list[Shift]:
    found = (other for entry in peers for other in entry.shifts if other.family is FINE)
    return [other for other in found if other.target != shift.target] or [shift]


def overlap(shift: Shift, peers: Sequence[Entry]) -> float:
    """Return how busy a pattern's place is with other classes' patterns; the average is 1."""
    busy = torch.stack([other.pattern.square().sum(0) for other in _ordinary(shift, peers)]).mean(0)
    busy = functional.avg_pool2d(busy[None], 3, 1, 1, count_include_pad=False)
    energy = shift.pattern.square().sum(0)
    return float((energy * busy).sum() / (energy.sum() * busy.mean()).clamp_min(1e-12))


def is_patch(shift: Shift, peers: Sequence[Entry]) -> bool:
    """A patch is more compact than ordinary patterns, and far more if it lies among them."""
    if shift.family is not FINE or shift.concentration < PATCH_CONCENTRATION:
        return False
    usual = median(other.concentration for other in _ordinary(shift, peers))
    return shift.concentration >= usual + (0.12 if overlap(shift, peers) <= 1.0 else 0.28)
