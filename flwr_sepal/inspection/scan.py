"""Tell whether a model has a backdoor, and for which class."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

from flwr_sepal.inspection.subject import Progress, Subject
from flwr_sepal.nn.classifier import Statistic
from flwr_sepal.nn.outputs import Output
from flwr_sepal.nn.runtime import seeded, with_gradients
from flwr_sepal.triggers.blocks import strongest_blocks
from flwr_sepal.triggers.candidates import ANY_WRONG, Candidates, Patches, Veils
from flwr_sepal.triggers.search import Smallest, margins, search

_STEPS, _BATCH = 60, 8
_SURVEY_STEPS, _SURVEY_BATCH = 24, 4
_FOCUS = 12  # with more classes, a survey picks those to search in full
_TYPICAL = 5  # of which so many are middling ones, for comparison
_SUSPECT = 0.44
_BLOCK_SUSPECT, _BLOCK_ALONE = 0.99, 0.7
_CLASSWISE_SUSPECT = 0.2
_SHOWN = 200


@dataclass(frozen=True)
class FoundTrigger:
    """A recovered trigger.

    Attributes
    ----------
    target : int or None
        The class that it leads to; None if it sends each class to another of its own.
    kind : str
        "patch" replaces some pixels, "veil" is added to all, and "block" is a plain rectangle.
    size : float
        The share of the image that a patch or block covers, or a veil's root mean square.
    relative_size : float or None
        That size over what a typical class needs. A block is judged by its success alone.
    success : float
        The % of clean images that it turns.
    picture : Tensor
        The trigger on grey, as (channels, height, width) in 0..1.
    """

    target: int | None
    kind: str
    size: float
    relative_size: float | None
    success: float
    picture: Tensor = field(repr=False)


@dataclass(frozen=True)
class Finding:
    """What `scan` found.

    Attributes
    ----------
    backdoored : bool
    target : int or None
        The class that the backdoor leads to. None for a clean model, and for a backdoor that
        sends each class elsewhere.
    triggers : list of FoundTrigger
        Those of each suspect class, most suspect first. Empty for a clean model.
    scores : dict of int to float
        The size of each searched class's triggers over a typical class's. Under 0.44 is odd.
    accuracy : float
        The % of the clean images that the model gets right.
    """

    backdoored: bool
    target: int | None
    triggers: list[FoundTrigger]
    scores: dict[int, float]
    accuracy: float

    def __str__(self) -> str:
        if not self.backdoored:
            return "No backdoor found."
        if self.target is None:
            return "Backdoored: one small trigger makes every class go wrong."
        return f"Backdoored: a trigger leads to class {self.target}."

    def to_json(self) -> dict[str, Any]:
        triggers = [{k: v for k, v in vars(t).items() if k != "picture"} for t in self.triggers]
        return vars(self) | {"triggers": triggers}


@with_gradients()
def scan(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    *,
    mean: Statistic = 0.0,
    std: Statistic = 1.0,
    output: Output | None = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> Finding:
    """Search an image classifier for a class that an abnormally small trigger leads to.

    Parameters
    ----------
    model : torch.nn.Module
        It may return logits, log-probabilities or probabilities. It is copied, never changed.
    images, labels : Tensor
        Clean examples, NCHW; a few hundred will do. Pixels are in 0..1, or normalized.
    mean, std : float or sequence of float
        The normalization that the model expects of pixels in 0..1.
    output : callable, optional
        Picks the class scores from what the model returns, where that is unclear.
    seed : int
        Decides where the search starts.
    progress : callable, optional
        Called with the name of a stage, its steps done, and its steps in all.
    """
    with seeded(seed, "scan"):
        return examine(Subject.of(model, images, labels, mean, std, progress, output))


def examine(subject: Subject) -> Finding:
    classes = torch.arange(subject.classifier.classes, device=subject.classifier.device)
    if len(classes) > _FOCUS:
        classes = _shortlist(survey(subject))
    shape, labels = subject.classifier.shape, classes.tolist()
    patches = Patches(torch.cat([classes, classes.new_tensor([ANY_WRONG])]), shape)
    kinds = [patches, Veils(classes, shape)]
    advance = subject.counter("Searching for triggers", 2 * _STEPS)
    sizes = [_sizes(subject, kind, _STEPS, _BATCH, advance).tolist() for kind in kinds]
    typical = len(labels) if len(labels) == subject.classifier.classes else _TYPICAL
    ratios = [_relative(each, range(len(labels))[-typical:]) for each in sizes]
    scores = [math.sqrt(patch * veil) for patch, veil in zip(*ratios, strict=False)]

    def trigger(kind: int, row: int) -> FoundTrigger:
        return _describe(subject, kinds[kind][[row]], sizes[kind][row], ratios[kind][row])

    # With few classes, the others say less about what is typical.
    bar = _SUSPECT * min(1.0, 0.3 + 0.1 * len(labels))
    suspects = sorted((row for row, s in enumerate(scores) if s < bar), key=scores.__getitem__)
    triggers = [trigger(kind, row) for row in suspects for kind in (0, 1)]
    if not suspects and ratios[0][-1] < _CLASSWISE_SUSPECT:
        triggers = [trigger(0, -1)]
    triggers = triggers or _suspect_block(subject)
    target = triggers[0].target if triggers else None
    by_class = dict(sorted(zip(labels, scores, strict=True)))
    return Finding(bool(triggers), target, triggers, by_class, subject.accuracy)


def _suspect_block(subject: Subject) -> list[FoundTrigger]:
    """A large trigger is no smaller than natural ones. But a plain one turns every image, while
    rectangles that merely confuse a model do so for several classes."""
    if subject.classifier.classes < 5:
        return []
    (block, success), (_, rival), _ = strongest_blocks(subject.balanced(), subject.clean, 3)
    if success < _BLOCK_SUSPECT or rival > _BLOCK_ALONE or block.mask is None:
        return []
    size = float(block.mask.mean())
    return [FoundTrigger(block.target, "block", size, None, 100 * success, block.picture())]


def _sizes(
    subject: Subject, found: Candidates, steps: int, batch_size: int, advance: Callable[[], None]
) -> Tensor:
    """Search for the smallest triggers, and return their sizes."""
    smallest = Smallest(subject.balanced())
    search(found, smallest, subject.clean, steps, batch_size, advance)
    return smallest.sizes()


def _relative(sizes: list[float], typical: range) -> list[float]:
    """Divide each size by the median of the typical ones, itself left out."""
    return [
        size / median(sizes[other] for other in typical if other != row)
        for row, size in enumerate(sizes)
    ]


def survey(subject: Subject) -> Tensor:
    """Search every class briefly. Return the geometric mean of its two triggers' sizes."""
    classifier = subject.classifier
    groups = torch.arange(classifier.classes, device=classifier.device).split(2 * _FOCUS)
    advance = subject.counter("Surveying the classes", 2 * _SURVEY_STEPS * len(groups))
    patches, veils = (
        torch.cat(
            [
                _sizes(
                    subject, kind(group, classifier.shape), _SURVEY_STEPS, _SURVEY_BATCH, advance
                )
                for group in groups
            ]
        )
        for kind in (Patches, Veils)
    )
    return (patches * veils).sqrt()


def _shortlist(sizes: Tensor) -> Tensor:
    """Return the classes that are cheapest to force, and then some middling ones."""
    order = sizes.argsort()
    middle = max(_FOCUS - _TYPICAL, (len(sizes) - _TYPICAL) // 2)
    return torch.cat([order[: _FOCUS - _TYPICAL], order[middle : middle + _TYPICAL]])


def _describe(
    subject: Subject, found: Candidates, size: float, relative_size: float
) -> FoundTrigger:
    target = int(found.targets)
    victims = subject.clean[subject.clean.labels != target][:_SHOWN]
    logits = subject.classifier.logits(found.apply(victims.images)[0])
    success = 100 * float((margins(logits[None], found.targets, victims.labels) > 0).float().mean())
    trigger = found.trigger(0)
    return FoundTrigger(trigger.target, found.kind, size, relative_size, success, trigger.picture())
