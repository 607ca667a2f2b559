"""Notice clients that send changes rather than weights, which no defense here could read."""

from collections.abc import Sequence

import torch

from flwr_sepal.nn.weights import Weights, flatten

REMEDY = (
    "Sepal reads every reply as a whole model, and cannot judge changes (deltas). Have clients "
    "send their weights; FedAvgM(server_learning_rate=...) then adds a part of the mean change"
)


def look_like_changes(model: Weights, replies: Sequence[Weights], keys: Sequence[str]) -> bool:
    """Tell whether every reply lies nearer to zero than to the model that went out."""
    origin = flatten(model, keys).float()
    vectors = (flatten(reply, keys).float() for reply in replies)
    return bool(replies) and all(each.norm() < (each - origin).norm() for each in vectors)


def adds_replies(model: Weights, mean: Weights, aggregate: Weights, keys: Sequence[str]) -> bool:
    """Tell whether a strategy added the replies' mean to the model, rather than moved towards it.

    In ``aggregate = a * model + b * mean``, moving towards the mean has ``a + b = 1``.
    """
    terms = torch.stack([flatten(each, keys).double() for each in (model, mean)], dim=1)
    fit = torch.linalg.pinv(terms.T @ terms) @ (terms.T @ flatten(aggregate, keys).double())
    return bool((fit[0] - 1).abs() < 0.01 < fit[1].abs() / 2)
