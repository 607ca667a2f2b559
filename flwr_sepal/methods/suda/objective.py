"""The client's loss in SuDA (equations 5 to 7)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from flwr_sepal.nn.classifier import Statistic, channelwise
from flwr_sepal.nn.features import outputs_and_features
from flwr_sepal.nn.images import Examples
from flwr_sepal.nn.outputs import Output, Reading


def alignment(
    features: Tensor, labels: Tensor, temperature: float = 0.07, emphasis: Tensor | float = 1.0
) -> Tensor:
    """Return equation 6 for a mixed batch of real and surrogate features.

    The paper leaves its distance open. This is the supervised contrastive loss, which is low when
    each feature lies nearer to the others of its class than to the rest. A feature with no other
    of its class adds zero. `emphasis` weights each feature's term.
    """
    unit = functional.normalize(features)
    itself = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    nearness = (unit @ unit.T / temperature).masked_fill(itself, -1e4).log_softmax(1)
    partners = (labels[:, None] == labels) & ~itself
    return -(emphasis * (nearness * partners).sum(1) / partners.sum(1).clamp_min(1)).mean()


@dataclass(frozen=True)
class SurrogateLoss:
    """Replaces ``cross_entropy(model(images), labels)`` in a client's training loop.

    Parameters
    ----------
    surrogate : Examples
        The data that the server sent.
    weight : float
        Lambda in equation 7.
    mean, std : float or sequence of float
        The normalization that the loop applies to its own images.
    output : callable, optional
        Picks the class scores from what the model returns in training, where that is unclear.
    """

    surrogate: Examples
    weight: float = 1.0
    mean: Statistic = 0.0
    std: Statistic = 1.0
    output: Output | None = None

    def __call__(
        self, model: nn.Module, images: Tensor, labels: Tensor, aligned: Tensor | None = None
    ) -> Tensor:
        """Return the loss on a real batch and as many surrogate images.

        `aligned` selects the real examples that equation 6 covers; by default, all of them.
        """
        noise = self.surrogate.sample(len(labels)).to(images.device)
        mean, std = (channelwise(value).to(images.device) for value in (self.mean, self.std))
        # One joint pass, so that BatchNorm sees both kinds of image together.
        outputs, features = outputs_and_features(
            model, torch.cat([images, (noise.images - mean) / std])
        )
        outputs, real = self.output(outputs) if self.output else outputs, len(labels)
        logits = Reading.of(outputs, real + len(noise)).logits(outputs)
        chosen = slice(None) if aligned is None else aligned
        distance = alignment(
            torch.cat([features[:real][chosen], features[real:].detach()]),
            torch.cat([labels[chosen], noise.labels]),
        )
        return (
            functional.cross_entropy(logits[:real], labels)
            + functional.cross_entropy(logits[real:], noise.labels)
            + self.weight * distance
        )
