"""Take backdoors out of a finished model, by recovering triggers and unlearning them in turns."""

import copy
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from flwr_sepal.inspection.scan import Finding, examine
from flwr_sepal.inspection.subject import Progress, Subject
from flwr_sepal.nn.classifier import Classifier, Statistic
from flwr_sepal.nn.images import Stamper
from flwr_sepal.nn.runtime import seeded
from flwr_sepal.triggers.blocks import strongest_blocks
from flwr_sepal.triggers.budgets import ANY_WRONG, Patches, Triggers, Veils

_CYCLES, _SEARCH_STEPS, _SEARCH_BATCH = 4, 40, 8
_TRAINING_STEPS, _BARE, _STAMPED = 55, 32, 24
_LEARNING_RATE = 0.007  # of each tensor's root mean square
_UNSUSPECTED, _MOST_TARGETS = 2, 6
_WORKING_BLOCK = 0.3
_SHIFT = 2  # pixels
_BLEND = 0.5
_PULL = 0.18  # the weight of a logit of pull toward a target
_KEEP = 8.0  # the weight of answers without a trigger


def purify(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    *,
    mean: Statistic = 0.0,
    std: Statistic = 1.0,
    finding: Finding | None = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> nn.Module:
    """Return a copy of an image classifier, in evaluation mode, that ignores its triggers.

    The arguments are those of `scan`; a thousand clean images will do. Passing the `finding` of
    an earlier scan saves repeating it. A model that seems clean is treated too, for the classes
    that are easiest to force.
    """
    with seeded(seed, "scan"):
        subject = Subject.of(model, images, labels, mean, std, progress)
        finding = finding or examine(subject)
    with seeded(seed, "purify"):
        _unlearn(subject, _targets(finding))
    repaired = copy.deepcopy(model)
    repaired.load_state_dict(subject.classifier.weights)
    return repaired.eval()


def _targets(finding: Finding) -> list[int]:
    suspects = [ANY_WRONG if each.target is None else each.target for each in finding.triggers]
    easiest = sorted(finding.scores, key=finding.scores.__getitem__)[:_UNSUSPECTED]
    return list(dict.fromkeys(suspects or easiest))[:_MOST_TARGETS]


def _unlearn(subject: Subject, targets: Sequence[int]) -> None:
    """Each cycle searches afresh, since a model that has unlearned one likeness of a trigger may
    still obey another. BatchNorm statistics stay, as a little data would only blur them."""
    classifier, teacher = subject.classifier, subject.frozen()
    aims = torch.tensor(targets, device=classifier.device)
    advance = subject.counter("Unlearning", _CYCLES * (2 * _SEARCH_STEPS + _TRAINING_STEPS))
    weights = [each for each in classifier.parameters() if each.is_floating_point()]
    rates = [_LEARNING_RATE * max(0.01, float(each.square().mean().sqrt())) for each in weights]
    optimizer = torch.optim.Adam(
        [{"params": [each], "lr": rate} for each, rate in zip(weights, rates, strict=True)]
    )
    total = _CYCLES * _TRAINING_STEPS
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 10, 1, 3 * (1 - step / total))
    )
    bank: list[Stamper] = []
    for _ in range(_CYCLES):
        for kind in (Patches, Veils):
            found = kind(aims, classifier.shape)
            found.fit(subject.frozen(), subject.clean, _SEARCH_STEPS, _SEARCH_BATCH, advance)
            forms = [found, found.grown()] if isinstance(found, Patches) else [found]
            bank += [partial(_amplified, f[[row]]) for f in forms for row in range(len(aims))]
        blocks = strongest_blocks(subject.frozen(), subject.clean, 3)
        bank += 2 * [b.stamp for b in blocks if b.target in targets and b.gain > _WORKING_BLOCK]
        with classifier.trainable():
            classifier.eval()
            for _ in range(_TRAINING_STEPS):
                batch = _jittered(subject.examples.sample(_BARE).images)
                stamped = _stamped(batch[:_STAMPED], bank)
                optimizer.zero_grad()
                _loss(
                    classifier, teacher(batch), batch, stamped, aims[aims != ANY_WRONG]
                ).backward()
                optimizer.step()
                schedule.step()
                advance()


def _jittered(images: Tensor) -> Tensor:
    """Shift a batch a little and blend some of its images, so that a few stand for many."""
    top, left = torch.randint(2 * _SHIFT + 1, (2,)).tolist()
    padded = functional.pad(images, (_SHIFT,) * 4, mode="replicate")
    images = padded[..., top : top + images.shape[2], left : left + images.shape[3]]
    shares = (
        _BLEND
        * torch.rand(len(images), 1, 1, 1)
        * (torch.arange(len(images)) % 2).view(-1, 1, 1, 1)
    )
    return images.lerp(images.roll(1, 0), shares.to(images.device))


def _amplified(trigger: Triggers, images: Tensor) -> Tensor:
    """The smallest trigger that works is fainter than the real one."""
    strength = 0.7 + 2.3 * torch.rand(len(images), 1, 1, 1) ** 2
    return trigger.apply(images, strength.to(images.device))[0]


def _stamped(images: Tensor, bank: Sequence[Stamper]) -> Tensor:
    parts = images.chunk(6)
    picks = torch.randint(len(bank), (len(parts),)).tolist()
    return torch.cat([bank[pick](part) for pick, part in zip(picks, parts, strict=True)])


def _loss(
    classifier: Classifier, taught: Tensor, bare: Tensor, stamped: Tensor, targets: Tensor
) -> Tensor:
    """With a trigger or without, answer as the original model does without one.

    A right answer is not enough: any pull toward a target that is left, a stronger trigger can use.
    """
    plain, marked = classifier(torch.cat([bare, stamped])).split([len(bare), len(stamped)])
    kept = functional.cross_entropy(plain / 2, (taught / 2).softmax(1))
    taught = taught[: len(stamped)]
    moves = marked - taught
    pull: Tensor = (moves - moves.mean(1, keepdim=True))[:, targets].relu().sum(1).mean()
    return _KEEP * kept + 0.5 * functional.cross_entropy(marked, taught.argmax(1)) + _PULL * pull
