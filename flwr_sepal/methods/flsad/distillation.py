"""Fine-tune a model so that recovered triggers no longer change its answers."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from flwr_sepal.methods.flsad.attention import attention_loss, stage_outputs
from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.images import Examples, Stamper
from flwr_sepal.repair import unlearning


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
    triggers: Mapping[int, Stamper],
    *,
    steps: int,
    batch_size: int,
    learning_rate: float,
    stamped_share: float,
    attention_weight: float,
    pull_weight: float,
) -> None:
    """Train in place on clean batches, and on copies that carry a label's trigger and keep their
    true label."""

    def loss(batch: Examples, stamped: Tensor) -> Tensor:
        count, images = len(stamped), torch.cat([batch.images, stamped])
        labels = torch.cat([batch.labels, batch.labels[:count]])
        value, logits = distillation_loss(classifier, images, labels, attention_weight)
        if not count:
            return value
        targets = _targets(list(triggers), count).to(labels.device)
        return value + pull_weight * pull(logits[:count], logits[len(batch) :], targets)

    with classifier.trainable():
        optimizer = torch.optim.SGD(classifier.parameters(), learning_rate, momentum=0.9)
        # The rate falls to zero over the second half, so the last batches leave no noise behind.
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(1, 2 - 2 * n / steps))
        batches = ((clean.sample(batch_size), list(triggers.values())) for _ in range(steps))
        unlearning.unlearn(optimizer, batches, loss, stamped_share, 5.0, schedule.step)


def _targets(labels: Sequence[int], count: int) -> Tensor:
    """Return the label of each stamped image: the triggers get equal parts of them, in order."""
    parts = torch.empty(count).tensor_split(len(labels))
    return torch.tensor(labels).repeat_interleave(torch.tensor([len(part) for part in parts]))
