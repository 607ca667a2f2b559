"""Test whether a model's triggers also act on the model that it was trained from.

This replaces SuDA's test of sizes. A client that holds much of a class makes that class as cheap
to force as a backdoor does. But its trigger draws features that the global model knows too, while
a new backdoor does nothing there.
"""

import math

import torch
from torch import Tensor

from flwr_sepal.methods.suda.masks import MaskTriggers
from flwr_sepal.nn.engine import Model
from flwr_sepal.nn.images import stamp
from flwr_sepal.triggers.search import centred_logits


@torch.no_grad()
def effects(model: Model, triggers: MaskTriggers, images: Tensor) -> Tensor:
    """Return how far each trigger raises its label's logit over the others', on average."""
    stamped = stamp(images, triggers.masks[:, None], triggers.patterns[:, None])
    rises = (centred_logits(model, stamped) - centred_logits(model, images[None])).mean(1)
    return rises.gather(1, triggers.labels[:, None])[:, 0]


def carry_over(own: Tensor, elsewhere: Tensor) -> Tensor:
    """Return the share of each effect that another model shows, or NaN where there is no effect."""
    return (elsewhere / own).where(own > 0, math.nan)


def typical(shares: Tensor) -> Tensor:
    """Return the median over the labels. One whose trigger has no effect carries nothing over."""
    return shares.nan_to_num(0).quantile(0.5, dim=-1)


def novelties(shares: Tensor, usual: Tensor) -> Tensor:
    """Return how far each share falls short of its row's usual one: 0 is as usual, and 1 is a
    trigger that does nothing elsewhere. It is NaN where nothing usually carries over."""
    return (1 - shares / usual[:, None]).where(usual[:, None] > 0, math.nan)


def against_global(shares: Tensor) -> Tensor:
    """Return the novelties of shares shaped (models, labels).

    The usual share is the model's own median, or the round's if that is higher, since a scaled
    update distorts every label.
    """
    own = typical(shares)
    return novelties(shares, own.maximum(own.quantile(0.5)))


def against_peers(shares: Tensor) -> Tensor:
    """Return one model's novelties from shares shaped (other models, labels).

    Most of the others may have the same backdoor, so the upper quartile over them counts.
    """
    return novelties(shares, typical(shares)).nanquantile(0.75, dim=0)
