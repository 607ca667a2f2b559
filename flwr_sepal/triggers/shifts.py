"""Find additive triggers to which one model reacts and a reference model does not."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from flwr_sepal.nn.engine import Model, Panel
from flwr_sepal.triggers.probes import Probes, unit

Schedule = Sequence[tuple[int, int, int]]
"""The stages of a search: how many starts are kept, the steps, and the probes in each step."""

_TOP_PIXELS = 0.04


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
    focus : float
        How hard each step draws the pattern together where it is strongest.
    """

    grid: int | None
    radius: float
    indifference: float
    targeted: bool
    schedule: Schedule
    focus: float = 0.0

    @property
    def images_a_step(self) -> int:
        """The most that a model and its reference are shown together."""
        return 2 * max(starts * probes for starts, _, probes in self.schedule)


FINE = Family(None, 3 / 28, 1.0, True, ((10, 3, 3), (2, 6, 5)))
BROAD = Family(14, 7 / 28, 0.5, True, ((10, 3, 3), (2, 5, 5)))
CLASSWISE = Family(None, 3 / 28, 0.3, False, ((3, 3, 5), (1, 6, 10)), focus=0.4)


@dataclass(frozen=True, eq=False)
class Shift:
    """A pattern to add to images, and how many logits more it moves a model than the reference."""

    pattern: Tensor
    target: int | None
    gain: float

    @cached_property
    def concentration(self) -> float:
        """The share of the pattern's energy that lies in its strongest 4% of pixels."""
        energy = self.pattern.square().sum(0).flatten()
        top = energy.topk(math.ceil(_TOP_PIXELS * len(energy))).values
        return float(top.sum() / energy.sum().clamp_min(1e-12))

    @cached_property
    def is_block(self) -> bool:
        """Whether it is a plain rectangle, rather than the result of a search."""
        return torch.equal(self.pattern, self.pattern.round())

    def stamp(self, images: Tensor) -> Tensor:
        return (images + self.pattern).clamp(0, 1)

    def picture(self) -> Tensor:
        """Draw the pattern on grey."""
        return (0.5 + self.pattern).clamp(0, 1).cpu()


def centred_logits(model: Model, images: Tensor, patterns: Tensor) -> Tensor:
    """Return centred logits with each pattern added, shaped (patterns, images, classes).

    For a panel, the patterns and the result have one more axis in front.
    """
    shifted = (images + patterns.unsqueeze(-4)).clamp(0, 1)
    logits: Tensor = model(shifted.flatten(-5, -4)).unflatten(-2, (-1, len(images)))
    return logits - logits.mean(-1, keepdim=True)


@torch.no_grad()
def reactions(model: Model, images: Tensor, patterns: Tensor) -> Tensor:
    """Return how each pattern moves a model's logits, shaped like `centred_logits`."""
    logits = centred_logits(model, images, functional.pad(patterns, (0, 0) * 3 + (1, 0)))
    return logits[..., 1:, :, :] - logits[..., :1, :, :]


def reactions_of_all(panels: Iterable[Panel], images: Tensor, patterns: Tensor) -> Tensor:
    """Return `reactions` of each model in some panels."""
    return torch.cat(
        [
            reactions(panel.run, images, patterns.expand(panel.size, *patterns.shape))
            for panel in panels
        ]
    )


def spread(excess: Tensor) -> Tensor:
    """Return how differently each pattern's excess falls on different images."""
    return (excess.var(1, correction=0).mean(1) + 1e-8).sqrt()


def _focused(patterns: Tensor, focus: float) -> Tensor:
    """Move each pattern's energy toward its strongest region."""
    if not focus:
        return patterns
    energy = functional.avg_pool2d(patterns.square().sum(1, keepdim=True), 5, 1, 2)
    return unit(patterns * energy**focus) * patterns.square().sum((1, 2, 3), keepdim=True).sqrt()


def search(
    subject: Model,
    reference: Model,
    probes: Probes,
    family: Family,
    schedule: Schedule | None = None,
    target: int | None = None,
) -> list[Shift]:
    """Return the triggers of the starts that survive the schedule, strongest first.

    Each start takes the best class of its own group, so the cost does not grow with the classes.
    With a `target`, there is one start, for that class.
    """
    return search_each(Panel.of([subject]), reference, probes, family, schedule, target)[0]


def search_each(
    subjects: Panel,
    reference: Model,
    probes: Probes,
    family: Family,
    schedule: Schedule | None = None,
    target: int | None = None,
) -> list[list[Shift]]:
    """Do `search` for several models at once. Rows hold the first model's starts, then the next's.

    No step waits for a value from the device.
    """
    schedule, count = schedule or family.schedule, subjects.size
    images = probes.blobs if family.targeted else probes.lookalikes
    with torch.no_grad():
        nothing = images.new_zeros(count, 1, *images.shape[1:])
        reference_rest = centred_logits(reference, images, nothing[0])
        subject_rest = centred_logits(subjects.run, images, nothing)
    classes = torch.arange(reference_rest.shape[2], device=images.device)
    starts = min(schedule[0][0], len(classes))
    outside = classes % starts != classes[:starts, None]
    if target is not None:
        starts, outside = 1, (classes != target)[None]
    outside, (channels, *sides) = outside.repeat(count, 1), images.shape[1:]
    shape = [channels, *(min(family.grid or side, side) for side in sides)]
    radius = family.radius * math.sqrt(math.prod(shape))
    # The classwise objective has no slope at zero.
    drawn = (0.0 if family.targeted else 0.1) * torch.rand(starts, *shape).to(images.device)
    drawn = drawn.repeat(count, 1, 1, 1)
    velocity, scores = torch.zeros_like(drawn), drawn.new_zeros(len(drawn))

    def measure(rows: Tensor | slice) -> tuple[Tensor, Tensor, Tensor]:
        patterns = functional.interpolate(drawn, sides, mode="bilinear") if family.grid else drawn
        before = centred_logits(reference, images[rows], patterns) - reference_rest[:, rows]
        after = centred_logits(subjects.run, images[rows], patterns.unflatten(0, (count, -1)))
        return patterns, before, (after - subject_rest[:, :, rows]).flatten(0, 1) - before

    total, step = sum(steps for _, steps, _ in schedule), 0
    orders = torch.rand(total, len(images)).argsort(1).to(images.device)
    numbers = torch.arange(count, device=images.device)[:, None]
    for keep, steps, batch_size in schedule:
        ranks = scores.view(count, -1).argsort(dim=1, descending=True, stable=True)
        kept = (ranks[:, :keep] + numbers * ranks.shape[1]).flatten()
        drawn, velocity, scores, outside = (v[kept] for v in (drawn, velocity, scores, outside))
        for _ in range(steps):
            drawn.requires_grad_()
            _, before, excess = measure(orders[step, :batch_size])
            if family.targeted:
                objective = excess.mean(1).masked_fill(outside, -math.inf).logsumexp(1)
            else:
                objective = spread(excess)
            objective = (
                objective - family.indifference * (before.square().mean((1, 2)) + 1e-4).sqrt()
            )
            (slope,) = torch.autograd.grad(objective.sum(), drawn)
            scores, velocity = 0.5 * scores + objective.detach(), 0.6 * velocity + unit(slope)
            stride = 0.45 * radius * (1 - 0.6 * step / total)
            drawn = _focused(drawn.detach() + stride * unit(velocity), family.focus)
            drawn = drawn.renorm(2, 0, radius)
            step += 1
    with torch.no_grad():
        patterns, _, excess = measure(slice(10))
    excess = excess.nan_to_num(0, 0, 0)
    gains, targets = excess.mean(1).masked_fill(outside, -math.inf).max(1)
    if family.targeted:
        shifts = list(map(Shift, patterns, targets.tolist(), gains.tolist()))
    else:
        shifts = list(map(Shift, patterns, [None] * len(patterns), spread(excess).tolist()))
    each = len(shifts) // count
    return [
        sorted(shifts[first : first + each], key=lambda shift: -shift.gain)
        for first in range(0, len(shifts), each)
    ]
