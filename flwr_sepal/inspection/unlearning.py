"""Make a classifier ignore the triggers for some classes, and otherwise answer as before."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from flwr_sepal.inspection.subject import Subject
from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.engine import Model
from flwr_sepal.nn.images import Examples
from flwr_sepal.nn.weights import parameter_keys
from flwr_sepal.triggers.candidates import ANY_WRONG, Candidates, Patches, Veils, Warps
from flwr_sepal.triggers.recovered import RecoveredTrigger
from flwr_sepal.triggers.search import Smallest, search

_BATCH, _TRIGGERS_A_BATCH = 32, 8
_STARTS = 4  # of a search, shared among the targets
_SHORTEST_STEP, _LONGEST_STEP = 0.003, 0.03  # of a tensor's root mean square
_SMALL_MODEL = 50_000  # weights
_LARGEST = {Patches: 0.15, Veils: 0.12, Warps: 0.08}  # larger ones are mostly ordinary features
_STRONGEST_PATCH, _STRONGEST_OTHER = 3.0, 1.5  # times the smallest trigger that works
_DISTORTION, _BLEND, _CONTRAST = 0.1, 0.5, 0.25  # the most, as shares
_WRONG, _PULL = 0.5, 0.5  # weights of an answer that a trigger changes, and of a logit of pull


@dataclass(frozen=True)
class Schedule:
    """Each cycle searches afresh, since a model that has unlearned one likeness of a trigger may
    still obey another."""

    cycles: int
    search: tuple[int, int]
    """Steps, and the images in each."""
    training_steps: int
    keep: float
    """The weight of the answers without a trigger."""


@dataclass(frozen=True)
class Aim:
    """What to unlearn: warps or other triggers, to some `targets`, from one `source` or all."""

    targets: Sequence[int]
    warped: bool = False
    source: int | None = None
    known: Sequence[RecoveredTrigger] = ()
    """Triggers to train on besides those that the search finds."""

    @property
    def kinds(self) -> Sequence[type[Candidates]]:
        return [Warps] if self.warped else [Patches, Veils]

    def victims(self, subject: Subject) -> Examples:
        clean = subject.clean
        return clean if self.source is None else clean[clean.labels == self.source]


def unlearn(subject: Subject, aim: Aim, schedule: Schedule) -> list[RecoveredTrigger]:
    """Change the subject's classifier, and return the triggers that it was trained on.

    BatchNorm statistics stay, as a little data would only blur them.
    """
    classifier, teacher = subject.classifier, subject.frozen()
    victims, total = aim.victims(subject), schedule.cycles * schedule.training_steps
    searching = schedule.cycles * len(aim.kinds) * schedule.search[0]
    advance = subject.counter("Unlearning", searching + total)
    optimizer = _optimizer(classifier)
    pace = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 5, 1, 2 * (1 - step / total))
    )
    bank = _STARTS * list(aim.known)
    for _ in range(schedule.cycles):
        bank += _recover(subject, aim, schedule.search, advance)
        with classifier.trainable():
            classifier.eval()
            for _ in range(schedule.training_steps):
                # A model can keep a warp's backdoor for just those images that are not moved.
                images = _batch(subject.examples, victims, moved=not aim.warped)
                optimizer.zero_grad()
                _loss(classifier, teacher, images, bank, schedule.keep).backward()
                optimizer.step()
                pace.step()
                advance()
    return bank


def _optimizer(classifier: Classifier) -> torch.optim.Optimizer:
    """The more weights move at once, the less a few images can hold the answers in place."""
    weights = [each for each in classifier.parameters() if each.is_floating_point()]
    size = sum(classifier.weights[key].numel() for key in parameter_keys(classifier.model))
    rate = min(_LONGEST_STEP, max(_SHORTEST_STEP, _LONGEST_STEP * _SMALL_MODEL / size))
    scales = [max(0.01, float(each.square().mean().sqrt())) for each in weights]
    groups = [{"params": [w], "lr": rate * scale} for w, scale in zip(weights, scales, strict=True)]
    return torch.optim.Adam(groups, fused=True)


def _recover(
    subject: Subject, aim: Aim, effort: tuple[int, int], advance: Callable[[], None]
) -> list[RecoveredTrigger]:
    model, classifier = subject.frozen(), subject.classifier
    targets = torch.tensor(aim.targets, device=classifier.device)
    targets = targets.repeat(max(1, _STARTS // len(targets)))
    found: list[Candidates] = []
    for kind in aim.kinds:
        latest = kind(targets, classifier.shape)
        search(latest, Smallest(model, _LARGEST[kind]), aim.victims(subject), *effort, advance)
        found += [latest, latest.grown()] if isinstance(latest, Patches) else [latest]
    return [each.trigger(row) for each in found for row in range(len(targets))]


def _batch(examples: Examples, victims: Examples, moved: bool) -> Tensor:
    """Distort, blend and dim images at random, so that a few stand for many. A quarter are of the
    `victims`, which may be a single class."""
    images = examples.sample(_BATCH).images
    extra = victims.sample(len(images[::4])).images
    images[: 4 * len(extra) : 4] = extra
    count, device = len(images), images.device
    if moved:
        maps = torch.eye(2, 3) + _DISTORTION * (2 * torch.rand(count, 2, 3) - 1)
        grid = functional.affine_grid(maps.to(device), list(images.shape), align_corners=False)
        images = functional.grid_sample(images, grid, "nearest", "border", align_corners=False)
    shares, gains = torch.rand(2, count, 1, 1, 1).to(device).unbind()
    blended = images.lerp(images.roll(1, 0), _BLEND * shares**2)
    return (blended * (1 + _CONTRAST * (2 * gains - 1))).clamp(0, 1)


def _amplified(trigger: RecoveredTrigger, images: Tensor) -> Tensor:
    """The smallest trigger that works is fainter than the real one."""
    strongest = _STRONGEST_OTHER if trigger.mask is None else _STRONGEST_PATCH
    strength = torch.empty(len(images), 1, 1, 1).uniform_(1, strongest)
    return trigger.stamp(images, strength.to(images.device))


def _loss(
    model: Classifier, teacher: Model, images: Tensor, bank: Sequence[RecoveredTrigger], keep: float
) -> Tensor:
    """With a trigger or without, answer as the original model does without one.

    A right answer is not enough: any pull toward a target that is left, a stronger trigger can use.
    """
    parts = images.tensor_split(_TRIGGERS_A_BATCH)
    picks = [(bank[int(torch.randint(len(bank), ()))], part) for part in parts]
    stamped = [_amplified(trigger, part) for trigger, part in picks]
    targets = [ANY_WRONG if t.target is None else t.target for t, part in picks for _ in part]
    plain, marked = model(torch.cat([images, *stamped])).chunk(2)
    taught = teacher(images)
    classes = torch.arange(model.classes, device=model.device)
    aimed = classes == classes.new_tensor(targets)[:, None]
    aimed &= classes != taught.argmax(1, keepdim=True)
    moves = marked - taught
    pull: Tensor = ((moves - moves.mean(1, keepdim=True)).relu() * aimed).sum(1).mean()
    kept, wrong = model.divergence(plain / 2, taught / 2), model.divergence(marked, taught)
    return keep * kept + _WRONG * wrong + _PULL * pull
