"""Fine-tune a model so that recovered triggers no longer change its answers."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from flwr_sepal.methods.flsad.attention import attention_loss, stage_outputs
from flwr_sepal.methods.flsad.samples import TriggerSamples
from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.images import Examples, stamp

_BATCH, _LONGEST_GRADIENT = 48, 5.0


def distillation_loss(
    classifier: Classifier, images: Tensor, labels: Tensor, attention_weight: float
) -> tuple[Tensor, Tensor]:
    """Return FLSAD's loss, cross-entropy plus weighted self-attention, and the logits."""
    with stage_outputs(classifier.model) as stages:
        logits = classifier(images)
    errors = functional.cross_entropy(logits, labels)
    if not attention_weight:
        return errors, logits
    return errors + attention_weight * attention_loss(list(stages.values())), logits


def pull(bare: Tensor, stamped: Tensor, targets: Tensor) -> Tensor:
    """Return the mean rise of each image's target logit over the others, where a trigger raises it.

    Cross-entropy is content once a recovered trigger fails. The real one is stronger, and uses
    whatever pull is left.
    """
    moves = stamped - bare
    return (moves - moves.mean(1, keepdim=True)).gather(1, targets[:, None]).relu().mean()


def unlearn(
    classifier: Classifier,
    clean: Examples,
    triggers: TriggerSamples | None,
    *,
    steps: int,
    learning_rate: float,
    stamped_share: float,
    amplification: float,
    attention_weight: float,
    pull_weight: float,
) -> None:
    """Train in place on clean batches, and on copies that carry a trigger and keep their label."""

    def loss(batch: Examples) -> Tensor:
        if triggers is None:
            return distillation_loss(classifier, batch.images, batch.labels, attention_weight)[0]
        count = math.ceil(stamped_share * len(batch))
        drawn = triggers.draw(count, amplification)
        images = torch.cat([batch.images, stamp(batch.images[:count], drawn.masks, drawn.patterns)])
        labels = torch.cat([batch.labels, batch.labels[:count]])
        value, logits = distillation_loss(classifier, images, labels, attention_weight)
        return value + pull_weight * pull(logits[:count], logits[len(batch) :], drawn.labels)

    with classifier.trainable():
        optimizer = torch.optim.SGD(classifier.parameters(), learning_rate, momentum=0.9)
        # The rate falls to zero over the second half, so the last batches leave no noise behind.
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(1, 2 - 2 * n / steps))
        for _ in range(steps):
            optimizer.zero_grad()
            loss(clean.sample(_BATCH)).backward()
            torch.nn.utils.clip_grad_norm_(classifier.parameters(), _LONGEST_GRADIENT)
            optimizer.step()
            schedule.step()
