"""Find additive triggers to which one model reacts and a reference model does not."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from flwr_sepal.search.probes import Probes, unit

Model = Callable[[Tensor], Tensor]
Schedule = Sequence[tuple[int, int, int]]
"""The stages of a search: how many starts are kept, the steps, and the probes in each step."""

_TOP_PIXELS = 0.04
_REPLAY_PROBES = 12


@dataclass(frozen=True)
class Family:
    """A kind of trigger.

    Attributes
    ----------
    grid : int or None
        The side of the coarse grid on which it is drawn; None for single pixels.
    radius : float
        The root mean square of its pattern.
    indifference : float
        The price of any reaction that it causes in the reference.
    targeted : bool
        Whether it favours one class on any image, or moves each class in its own way.
    schedule : Schedule
        How one update is searched for it.
    floor : float
        A smaller gain, in logits, is too little to matter.
    """

    name: str
    grid: int | None
    radius: float
    indifference: float
    targeted: bool
    schedule: Schedule
    floor: float


FINE = Family("fine", None, 3 / 28, 1.0, True, ((10, 3, 4), (2, 7, 6)), 2.0)
BROAD = Family("broad", 7, 12 / 28, 0.5, True, ((10, 3, 4), (2, 5, 6)), 3.0)
CLASSWISE = Family("classwise", None, 3 / 28, 0.3, False, ((1, 9, 10),), 0.5)


@dataclass(frozen=True, eq=False)
class Shift:
    """A pattern to add to images, and how many logits more it moves a model than the reference."""

    family: Family
    pattern: Tensor
    target: int | None
    gain: float

    @cached_property
    def direction(self) -> Tensor:
        return unit(self.pattern[None]).flatten()

    @cached_property
    def concentration(self) -> float:
        """The share of the pattern's energy that lies in its strongest 4% of pixels."""
        energy = self.pattern.square().sum(0).flatten()
        top = energy.topk(math.ceil(_TOP_PIXELS * len(energy))).values
        return float(top.sum() / energy.sum().clamp_min(1e-12))

    @cached_property
    def locality(self) -> float:
        """The share of the pattern's energy in its strongest window of a quarter of the image."""
        energy = self.pattern.square().sum(0, keepdim=True)
        window = [math.ceil(side / 2) for side in energy.shape[1:]]
        sums = functional.avg_pool2d(energy, window, stride=1, divisor_override=1)
        return float(sums.max() / energy.sum().clamp_min(1e-12))

    def likeness(self, other: "Shift") -> float:
        """Return the cosine between two patterns of one family and target, and otherwise 0."""
        comparable = self.target == other.target and self.family is other.family
        return float(self.direction @ other.direction) if comparable else 0.0

    def picture(self) -> Tensor:
        """Draw the pattern on grey."""
        return (0.5 + self.pattern).clamp(0, 1).cpu()


def _centred(model: Model, images: Tensor, patterns: Tensor) -> Tensor:
    """Return centred logits, shaped (patterns, images, classes)."""
    shifted = (images + patterns[:, None]).clamp(0, 1)
    logits: Tensor = model(shifted.flatten(0, 1)).unflatten(0, shifted.shape[:2])
    return logits - logits.mean(2, keepdim=True)


def _spread(excess: Tensor) -> Tensor:
    """Return how differently each pattern's excess falls on different images."""
    return (excess.var(1, correction=0).mean(1) + 1e-8).sqrt()


class Subject:
    """A loaded model, with its outputs on the bare probes."""

    @torch.no_grad()
    def __init__(self, model: Model, probes: Probes) -> None:
        self.model = model
        self.images = {True: probes.blobs, False: probes.lookalikes.images}
        nothing = torch.zeros_like(probes.blobs[:1])
        self.resting = {key: _centred(model, x, nothing)[0] for key, x in self.images.items()}

    def reaction(self, patterns: Tensor, targeted: bool, rows: Tensor | slice) -> Tensor:
        """Return how each pattern moves the logits on some probes: (patterns, probes, classes)."""
        moved = _centred(self.model, self.images[targeted][rows], patterns)
        return moved - self.resting[targeted][rows]


@torch.no_grad()
def replay(model: Model, probes: Probes, shifts: Sequence[Shift]) -> list[Tensor]:
    """Return a model's reaction to each trigger, shaped (probes, classes), by forward passes."""
    reactions: dict[Shift, Tensor] = {}
    for targeted, images in ((True, probes.blobs), (False, probes.lookalikes.images)):
        if alike := [shift for shift in shifts if shift.family.targeted == targeted]:
            patterns = torch.stack([torch.zeros_like(images[0]), *(s.pattern for s in alike)])
            logits = _centred(model, images[:_REPLAY_PROBES], patterns)
            reactions |= dict(zip(alike, logits[1:] - logits[0], strict=True))
    return [reactions[shift] for shift in shifts]


def gain(shift: Shift, reaction: Tensor, reference_reaction: Tensor) -> float:
    """Return how many logits more a trigger moves one model than the reference."""
    excess = (reaction - reference_reaction).nan_to_num(0, 0, 0)
    return float(_spread(excess[None]) if shift.target is None else excess[:, shift.target].mean())


def lean(subject: Subject, reference: Subject) -> Tensor:
    """Return how much more the subject favours each class on lookalikes with no trigger."""
    return (subject.resting[False] - reference.resting[False]).mean(0)


def search(
    subject: Subject,
    reference: Subject,
    family: Family,
    schedule: Schedule | None = None,
    target: int | None = None,
) -> list[Shift]:
    """Return the triggers of the starts that survive the schedule, strongest first.

    Each start takes the best class of its own group, so the cost does not grow with the classes.
    With a `target`, there is one start, for that class.
    """
    schedule, images = schedule or family.schedule, subject.images[family.targeted]
    classes = torch.arange(subject.resting[True].shape[1], device=images.device)
    starts = min(schedule[0][0], len(classes))
    outside = classes % starts != classes[:starts, None]
    if target is not None:
        starts, outside = 1, (classes != target)[None]
    channels, *sides = images.shape[1:]
    shape = [channels, *(min(family.grid or side, side) for side in sides)]
    radius = family.radius * math.sqrt(math.prod(shape))
    # The classwise objective has no slope at zero.
    drawn = (0.0 if family.targeted else 0.1) * torch.rand(starts, *shape).to(images.device)
    velocity, scores = torch.zeros_like(drawn), drawn.new_zeros(starts)

    def measure(rows: Tensor | slice) -> tuple[Tensor, Tensor, Tensor]:
        patterns = functional.interpolate(drawn, sides, mode="bilinear") if family.grid else drawn
        before = reference.reaction(patterns, family.targeted, rows)
        return patterns, before, subject.reaction(patterns, family.targeted, rows) - before

    total, step = sum(steps for _, steps, _ in schedule), 0
    for keep, steps, batch_size in schedule:
        kept = scores.argsort(descending=True, stable=True)[:keep]
        drawn, velocity, scores, outside = (v[kept] for v in (drawn, velocity, scores, outside))
        for _ in range(steps):
            drawn.requires_grad_()
            _, before, excess = measure(torch.randperm(len(images))[:batch_size])
            if family.targeted:
                objective = excess.mean(1).masked_fill(outside, -math.inf).logsumexp(1)
            else:
                objective = _spread(excess)
            objective = (
                objective - family.indifference * (before.square().mean((1, 2)) + 1e-4).sqrt()
            )
            (slope,) = torch.autograd.grad(objective.sum(), drawn)
            scores, velocity = 0.5 * scores + objective.detach(), 0.6 * velocity + unit(slope)
            stride = 0.45 * radius * (1 - 0.6 * step / total)
            drawn = (drawn.detach() + stride * unit(velocity)).renorm(2, 0, radius)
            step += 1
    with torch.no_grad():
        patterns, _, excess = measure(slice(_REPLAY_PROBES))
    excess = excess.nan_to_num(0, 0, 0)
    gains, targets = excess.mean(1).masked_fill(outside, -math.inf).max(1)
    shifts = [
        Shift(family, pattern, target, rise)
        if family.targeted
        else Shift(family, pattern, None, spread)
        for pattern, target, rise, spread in zip(
            patterns, targets.tolist(), gains.tolist(), _spread(excess).tolist(), strict=True
        )
    ]
    return sorted(shifts, key=lambda shift: -shift.gain)
