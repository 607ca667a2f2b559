"""Make a model ignore a trigger, by the smallest change to its weights that does so.

Ordinary fine-tuning on made-up images costs several points of accuracy. These steps follow only
the difference between triggered and bare images, so they leave the rest of the model alone.
"""

import torch
from torch import Tensor

from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.triggers.shifts import Shift, centred_logits, spread

_STEPS, _BATCH = 10, 20
_LEFT = 0.1, 0.3  # without a target, the reaction is a spread, which never nears zero


def desensitize(classifier: Classifier, images: Tensor, shift: Shift) -> None:
    """Halve the model's reaction, to first order, until a tenth of it is left."""
    patterns = torch.stack([torch.zeros_like(shift.pattern), shift.pattern])
    with classifier.trainable():
        weights = [weight for weight in classifier.eval().parameters() if weight.ndim > 1]
        goal = None
        for _ in range(_STEPS):
            batch = images[torch.randperm(len(images))[:_BATCH]]
            moves = centred_logits(classifier, batch, patterns).diff(dim=0)
            reaction = spread(moves)[0] if shift.target is None else moves[..., shift.target].mean()
            goal = goal or _LEFT[shift.target is None] * max(1.0, float(reaction.detach()))
            if not weights or not reaction > goal:
                break
            slopes = torch.autograd.grad(reaction, weights, materialize_grads=True)
            with torch.no_grad():
                stride = reaction / (2 * sum(slope.square().sum() for slope in slopes) + 1e-12)
                for weight, slope in zip(weights, slopes, strict=True):
                    weight.sub_(stride * slope)
