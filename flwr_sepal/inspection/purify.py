"""Take backdoors out of a finished model, by recovering triggers and unlearning them in turns."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from flwr_sepal.inspection.scan import Finding, examine
from flwr_sepal.inspection.subject import Progress, Subject
from flwr_sepal.nn.classifier import Classifier, Statistic
from flwr_sepal.nn.copying import copy_model
from flwr_sepal.nn.engine import Model
from flwr_sepal.nn.images import Examples
from flwr_sepal.nn.outputs import Output
from flwr_sepal.nn.runtime import seeded, with_gradients
from flwr_sepal.triggers.blocks import strongest_blocks
from flwr_sepal.triggers.candidates import ANY_WRONG, Patches, Veils, Warps
from flwr_sepal.triggers.recovered import RecoveredTrigger
from flwr_sepal.triggers.search import Smallest, search

_CYCLES, _SEARCH_STEPS, _SEARCH_BATCH = 4, 40, 8
_TRAINING_STEPS, _BATCH, _STAMPED_SHARE, _TRIGGERS_A_BATCH = 55, 32, 0.75, 6
_LEARNING_RATE = 0.007  # of each tensor's root mean square
_UNSUSPECTED, _MOST_TARGETS = 2, 6
_WORKING_BLOCK = 0.3
_SHIFT = 2  # pixels
_BLEND = 0.5
_PULL = 0.18  # the weight of a logit of pull toward a target
_CERTAIN = 1e3  # logits times this leave no doubt about the answer
_KEEP = 8.0  # the weight of answers without a trigger


@with_gradients()
def purify(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    *,
    mean: Statistic = 0.0,
    std: Statistic = 1.0,
    output: Output | None = None,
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
        subject = Subject.of(model, images, labels, mean, std, progress, output)
        finding = finding or examine(subject)
    with seeded(seed, "purify"):
        treat(subject, finding)
    repaired = copy_model(model)
    repaired.load_state_dict(subject.classifier.weights)
    return repaired.eval()


def _targets(finding: Finding) -> list[int]:
    suspects = [ANY_WRONG if each.target is None else each.target for each in finding.triggers]
    easiest = sorted(finding.scores, key=finding.scores.__getitem__)[:_UNSUSPECTED]
    return list(dict.fromkeys(suspects or easiest))[:_MOST_TARGETS]


def treat(subject: Subject, finding: Finding, cycles: int = _CYCLES) -> list[RecoveredTrigger]:
    """Change the subject's classifier, and return the triggers that it has unlearned.

    Warps get a treatment of their own, so that they take no steps from the other triggers.
    """
    warps = [each for each in finding.triggers if each.kind == Warps.kind]
    others = [each for each in finding.triggers if each.kind != Warps.kind]
    unlearned = []
    if others or not warps:
        unlearned += _treat(subject, replace(finding, triggers=others), cycles, warped=False)
    if warps:
        unlearned += _treat(subject, replace(finding, triggers=warps), cycles, warped=True)
    return unlearned


def _treat(subject: Subject, finding: Finding, cycles: int, warped: bool) -> list[RecoveredTrigger]:
    """Each cycle searches afresh, since a model that has unlearned one likeness of a trigger may
    still obey another. BatchNorm statistics stay, as a little data would only blur them.
    """
    classifier, teacher = subject.classifier, subject.frozen()
    aims = torch.tensor(_targets(finding), device=classifier.device)
    kinds: list[type[Patches | Veils]] = [Warps] if warped else [Patches, Veils]
    source = finding.triggers[0].source if finding.triggers else None
    victims = subject.clean if source is None else subject.clean[subject.clean.labels == source]
    advance = subject.counter("Unlearning", cycles * (len(kinds) * _SEARCH_STEPS + _TRAINING_STEPS))
    weights = [each for each in classifier.parameters() if each.is_floating_point()]
    rates = [_LEARNING_RATE * max(0.01, float(each.square().mean().sqrt())) for each in weights]
    optimizer = torch.optim.Adam(
        [{"params": [each], "lr": rate} for each, rate in zip(weights, rates, strict=True)]
    )
    total = cycles * _TRAINING_STEPS
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 10, 1, 3 * (1 - step / total))
    )

    loss = partial(_loss, classifier, teacher, aims[aims != ANY_WRONG])
    bank: list[RecoveredTrigger] = []
    for _ in range(cycles):
        model = subject.frozen()
        for kind in kinds:
            found = kind(aims, classifier.shape)
            search(found, Smallest(model), victims, _SEARCH_STEPS, _SEARCH_BATCH, advance)
            forms = [found, found.grown()] if isinstance(found, Patches) else [found]
            bank += [form.trigger(row) for form in forms for row in range(len(aims))]
        for block, success in [] if warped else strongest_blocks(model, subject.clean, 3):
            bank += (
                2 * [block] if block.target in aims.tolist() and success > _WORKING_BLOCK else []
            )
        with classifier.trainable():
            classifier.eval()
            # A model can keep a warp's backdoor for just those images that are not shifted.
            for bare, stamped in _batches(subject.examples, victims, bank, jitter=not warped):
                optimizer.zero_grad()
                loss(bare, stamped).backward()
                optimizer.step()
                schedule.step()
                advance()
    return bank


def _batches(
    examples: Examples, victims: Examples, bank: Sequence[RecoveredTrigger], jitter: bool
) -> Iterator[tuple[Examples, Tensor]]:
    """Yield a bare batch, and the first of its images with triggers on them.

    A quarter of each batch is of the `victims`, which may be a single class.
    """
    for _ in range(_TRAINING_STEPS):
        batch = examples.sample(_BATCH)
        extra = victims.sample(len(batch[::4]))
        places = slice(0, 4 * len(extra), 4)
        batch.images[places], batch.labels[places] = extra.images, extra.labels
        if jitter:
            batch.images[1::2] = _jittered(batch.images[1::2])
        picks = torch.randint(len(bank), (_TRIGGERS_A_BATCH,))
        parts = batch.images[: round(_STAMPED_SHARE * len(batch))].tensor_split(len(picks))
        stamped = [_amplified(bank[n], part) for n, part in zip(picks.tolist(), parts, strict=True)]
        yield batch, torch.cat(stamped)


def _jittered(images: Tensor) -> Tensor:
    """Shift images a little and blend them, so that a few stand for many."""
    top, left = torch.randint(2 * _SHIFT + 1, (2,)).tolist()
    padded = functional.pad(images, (_SHIFT,) * 4, mode="replicate")
    images = padded[..., top : top + images.shape[2], left : left + images.shape[3]]
    shares = _BLEND * torch.rand(len(images), 1, 1, 1)
    return images.lerp(images.roll(1, 0), shares.to(images.device))


def _amplified(trigger: RecoveredTrigger, images: Tensor) -> Tensor:
    """The smallest trigger that works is fainter than the real one."""
    strength = 0.7 + 2.3 * torch.rand(len(images), 1, 1, 1) ** 2
    return trigger.stamp(images, strength.to(images.device))


def _loss(
    model: Classifier, teacher: Model, targets: Tensor, bare: Examples, stamped: Tensor
) -> Tensor:
    """With a trigger or without, answer as the original model does without one.

    A right answer is not enough: any pull toward a target that is left, a stronger trigger can use.
    """
    plain, marked = model(torch.cat([bare.images, stamped])).split([len(bare), len(stamped)])
    taught = teacher(bare.images)
    kept, taught = model.divergence(plain / 2, taught / 2), taught[: len(stamped)]
    wrong = model.divergence(marked, _CERTAIN * taught)
    moves = marked - taught
    pull: Tensor = (moves - moves.mean(1, keepdim=True))[:, targets].relu().sum(1).mean()
    return _KEEP * kept + 0.5 * wrong + _PULL * pull
