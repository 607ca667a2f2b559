"""Tell whether a model has a backdoor, and for which class."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from flwr_sepal.inspection.sizes import (
    FOCUS,
    FULL,
    TYPICAL,
    easiest_pair,
    relative,
    shortlist,
    smallest,
    survey,
)
from flwr_sepal.inspection.subject import Progress, Subject
from flwr_sepal.nn.classifier import Statistic
from flwr_sepal.nn.outputs import Output
from flwr_sepal.nn.runtime import seeded, with_gradients
from flwr_sepal.triggers.blocks import strongest_blocks
from flwr_sepal.triggers.candidates import ANY_WRONG, Candidates, Patches, Veils, Warps
from flwr_sepal.triggers.search import margins

_SUSPECT, _WARP_SUSPECT, _PAIR_SUSPECT = 0.44, 0.54, 0.21  # of a typical size
_LARGEST_WARP = 0.08  # of a side; more smears any image into something else
_WARP_ALONE = 0.7  # of the next smallest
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
        "patch" replaces some pixels, "veil" is added to all, "block" is a plain rectangle, and
        "warp" moves them.
    size : float
        The share of the image that a patch or block covers, or the root mean square of a veil or
        of a warp's moves, in sides of the image.
    relative_size : float or None
        That size over what a typical class needs. A block is judged by its success alone.
    success : float
        The % of clean images that it turns.
    picture : Tensor
        The trigger on grey, or a warp on a chessboard, as (channels, height, width) in 0..1.
    source : int or None
        The one class that it was found to work on; None if it works on all.
    """

    target: int | None
    kind: str
    size: float
    relative_size: float | None
    success: float
    picture: Tensor = field(repr=False)
    source: int | None = None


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
    """One source class and blocks are tried only if nothing else is found."""
    classes = torch.arange(subject.classifier.classes, device=subject.classifier.device)
    if len(classes) > FOCUS:
        classes = shortlist(survey(subject, Patches, Veils))
    shape, labels = subject.classifier.shape, classes.tolist()
    patches = Patches(torch.cat([classes, classes.new_tensor([ANY_WRONG])]), shape)
    kinds = [patches, Veils(classes, shape)]
    advance = subject.counter("Searching for triggers", 2 * FULL[0])
    sizes = [smallest(subject, kind, FULL, advance).tolist() for kind in kinds]
    ratios = [relative(each, _typical(subject, classes)) for each in sizes]
    scores = [math.sqrt(patch * veil) for patch, veil in zip(*ratios, strict=False)]

    def trigger(kind: int, row: int) -> FoundTrigger:
        return _describe(subject, kinds[kind][[row]], sizes[kind][row], ratios[kind][row])

    bar = _SUSPECT * _caution(classes)
    suspects = sorted((row for row, s in enumerate(scores) if s < bar), key=scores.__getitem__)
    triggers = [trigger(kind, row) for row in suspects for kind in (0, 1)]
    if not suspects and ratios[0][-1] < _CLASSWISE_SUSPECT:
        triggers = [trigger(0, -1)]
    triggers += _suspect_warp(subject, classes)
    triggers = triggers or _suspect_pair(subject) or _suspect_block(subject)
    target = triggers[0].target if triggers else None
    by_class = dict(sorted(zip(labels, scores, strict=True)))
    return Finding(bool(triggers), target, triggers, by_class, subject.accuracy)


def _typical(subject: Subject, classes: Tensor) -> range:
    """Return the rows of the searched classes that were not picked for being easy."""
    return range(len(classes))[0 if len(classes) == subject.classifier.classes else -TYPICAL :]


def _caution(classes: Tensor) -> float:
    """With few classes, the others say less about what is typical."""
    return min(1.0, 0.3 + 0.1 * len(classes))


def _suspect_warp(subject: Subject, classes: Tensor) -> list[FoundTrigger]:
    warps = Warps(classes, subject.classifier.shape)
    sizes = smallest(subject, warps, FULL, subject.counter("Searching for warps", FULL[0])).tolist()
    ratios = relative(sizes, _typical(subject, classes))
    row = ratios.index(ratio := min(ratios))
    # Warps confuse a model of photographs for several classes alike, and a backdoor has one.
    alone = sizes[row] <= min(_LARGEST_WARP, _WARP_ALONE * sorted(sizes)[1])
    if ratio >= _WARP_SUSPECT * _caution(classes) or not alone:
        return []
    return [_describe(subject, warps[[row]], sizes[row], ratio)]


def _suspect_pair(subject: Subject) -> list[FoundTrigger]:
    if not (pair := easiest_pair(subject)) or pair.cost >= _PAIR_SUSPECT:
        return []
    return [_describe(subject, pair.patch, pair.size, pair.cost, pair.source)]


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


def _describe(
    subject: Subject,
    found: Candidates,
    size: float,
    relative_size: float,
    source: int | None = None,
) -> FoundTrigger:
    target = int(found.targets)
    labels = subject.clean.labels
    victims = subject.clean[labels != target if source is None else labels == source][:_SHOWN]
    logits = subject.classifier.logits(found.apply(victims.images)[0])
    success = 100 * float((margins(logits[None], found.targets, victims.labels) > 0).float().mean())
    trigger = found.trigger(0)
    return FoundTrigger(
        trigger.target, found.kind, size, relative_size, success, trigger.picture(), source
    )
