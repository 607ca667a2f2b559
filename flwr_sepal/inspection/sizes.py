"""Measure how small a trigger can be and still lead to a class."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import median

import torch
from torch import Tensor

from flwr_sepal.inspection.subject import Subject
from flwr_sepal.nn.images import Examples
from flwr_sepal.triggers.candidates import Candidates, Patches
from flwr_sepal.triggers.search import Smallest, search

FULL, BRIEF = (60, 8), (24, 4)
"""A search's steps, and the images in each."""
FOCUS, TYPICAL = 12, 5
"""With more candidates, a survey picks so many to search in full, and so many middling ones among
them for comparison."""

_PAIRS, _FEWEST_SOURCES = (40, 4), 5
_FEWEST_OF_A_SOURCE = 25  # images; a smaller set of them is easy to turn by chance
_MARGIN = 2.0  # logits


def smallest(
    subject: Subject,
    found: Candidates,
    effort: tuple[int, int],
    advance: Callable[[], None],
    examples: Examples | None = None,
) -> Tensor:
    """Search for the smallest triggers, and return their sizes."""
    objective = Smallest(subject.balanced())
    search(found, objective, examples or subject.clean, *effort, advance)
    return objective.sizes()


def relative(sizes: Sequence[float], typical: range) -> list[float]:
    """Divide each size by the median of the typical ones, itself left out."""
    return [
        size / median(sizes[other] for other in typical if other != row)
        for row, size in enumerate(sizes)
    ]


def survey(subject: Subject, *kinds: type[Candidates]) -> Tensor:
    """Search every class briefly. Return the geometric mean of its triggers' sizes."""
    shape, device = subject.classifier.shape, subject.classifier.device
    groups = torch.arange(subject.classifier.classes, device=device).split(2 * FOCUS)
    advance = subject.counter("Surveying the classes", len(kinds) * BRIEF[0] * len(groups))
    sizes = [
        torch.cat([smallest(subject, kind(group, shape), BRIEF, advance) for group in groups])
        for kind in kinds
    ]
    return torch.stack(sizes).log().mean(0).exp()


def shortlist(sizes: Tensor) -> Tensor:
    """Return the places of the smallest sizes, and then of some middling ones."""
    order = sizes.argsort()
    middle = max(FOCUS - TYPICAL, (len(sizes) - TYPICAL) // 2)
    return torch.cat([order[: FOCUS - TYPICAL], order[middle : middle + TYPICAL]])


@dataclass(frozen=True)
class Pair:
    """A patch that sends one class to another. Similar classes need only a small one, so its
    `cost` is its size over the root of the gap in logits that it bridges."""

    source: int
    patch: Patches
    size: float
    cost: float


def easiest_pair(subject: Subject) -> Pair | None:
    """Return the cheapest pair, with its cost over a typical one's, if there are enough to tell."""
    classifier, clean = subject.classifier, subject.clean
    classes = torch.arange(classifier.classes, device=classifier.device)
    own = {source: clean[clean.labels == source] for source in classes.tolist()}
    own = {source: each for source, each in own.items() if len(each) >= _FEWEST_OF_A_SOURCE}
    if len(classes) > FOCUS or len(own) < _FEWEST_SOURCES:
        return None
    advance = subject.counter("Searching one class at a time", len(own) * _PAIRS[0])
    pairs = []
    for source, examples in own.items():
        found = Patches(classes[classes != source], classifier.shape)
        logits = subject.clean_logits[clean.labels == source]
        gaps = (logits[:, source, None] - logits[:, found.targets]).quantile(0.75, dim=0)
        sizes = smallest(subject, found, _PAIRS, advance, examples)
        costs = zip(sizes.tolist(), (sizes / (gaps + _MARGIN).sqrt()).tolist(), strict=True)
        pairs += [Pair(source, found[[row]], *each) for row, each in enumerate(costs)]
    best = min(pairs, key=lambda each: each.cost)
    return replace(best, cost=best.cost / median(each.cost for each in pairs))
