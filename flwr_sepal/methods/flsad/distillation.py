"""Fine-tune a model so that recovered triggers no longer change its answers."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from flwr_sepal.methods.flsad.attention import attention_loss, stage_outputs
from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.images import Examples, Stamper
from flwr_sepal.repair import unlearning


def distillation_loss(
    classifier: Classifier, images: Tensor, labels: Tensor, attention_weight: float
) -> Tensor:
    """Return FLSAD's loss: cross-entropy plus weighted self-attention distillation."""
    if not attention_weight:
        return functional.cross_entropy(classifier(images), labels)
    with stage_outputs(classifier.model) as stages:
        errors = functional.cross_entropy(classifier(images), labels)
    return errors + attention_weight * attention_loss(list(stages.values()))


def unlearn(
    classifier: Classifier,
    clean: Examples,
    triggers: Sequence[Stamper],
    *,
    steps: int,
    batch_size: int,
    learning_rate: float,
    stamped_share: float,
    attention_weight: float,
) -> None:
    """Train in place on clean batches, part of which carry a trigger and keep their true label."""

    def loss(batch: Examples, stamped: Tensor) -> Tensor:
        images = torch.cat([stamped, batch.images[len(stamped) :]])
        return distillation_loss(classifier, images, batch.labels, attention_weight)

    with classifier.trainable():
        optimizer = torch.optim.SGD(classifier.parameters(), learning_rate, momentum=0.9)
        batches = ((clean.sample(batch_size), triggers) for _ in range(steps))
        unlearning.unlearn(optimizer, batches, loss, stamped_share, longest_gradient=5.0)
