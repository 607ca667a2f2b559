"""What an update's output layer shows of training. Reversing the update negates each value."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from flwr_sepal.defense.conduct import cosine

_MANY_OUTPUTS, _LEAST_UNITS = 10, 16
_STEEPNESS = 9  # a cosine of -0.8 comes by chance in one honest update of 200, and -0.95 in none


def sharpening(rows: Tensor, change: Tensor) -> float:
    """Training makes a model surer of its answers. What acts on the layer's mean input is left
    out, since it only shifts the classes' shares toward the node's own."""
    if len(rows) > 2:
        mean = functional.normalize(change.abs().sum(0), dim=0, eps=1e-30)
        change = change - (change @ mean).outer(mean)
    return cosine(change.flatten(), rows.flatten())


def skew(change: Tensor) -> float:
    """An example raises one class and lowers the others a little, the more evidently the fewer
    classes its node holds. This is the columns' mean skewness. With few rows, much is chance."""
    if len(change) <= 2:
        return 0.0
    cubes = functional.normalize(change, dim=0, eps=1e-30).pow(3).sum(0)
    return float(cubes.mean()) * min(1, len(change) / _MANY_OUTPUTS)


def balance(weights: Sequence[Tensor], changes: Sequence[Tensor]) -> float:
    """Test a law of gradient descent, on a model's tensors up to its output weight.

    Scaling a unit's incoming weights up and its outgoing ones down changes no output. So descent
    conserves the difference of their squared norms (Du, Hu and Lee, 2018): with each term taken
    as incoming less outgoing, <w, d> = -|d|^2 / 2. Over the units the two sides are then parallel,
    and for a reversed update opposite. Where the law fails, as under Adam, the left side is far
    the longer, and the result is near 0.
    """
    if len(weights) < 2 or not weights[-2].ndim:
        return 0.0
    units = len(weights[-2])
    if units < _LEAST_UNITS or weights[-1].shape[1] % units:
        return 0.0
    biased = len(weights) > 2 and weights[-2].ndim == 1 and weights[-3].shape[:1] == (units,)
    *incoming, (weight, change) = list(zip(weights, changes, strict=True))[-2 - biased :]
    outgoing = _products(weight.transpose(0, 1), change.transpose(0, 1), units)
    terms = sum((_products(*pair, units) for pair in incoming), -outgoing)
    decay = functional.normalize(terms[2], dim=0)  # weight decay adds a multiple of this
    left, right = terms[:2] - (terms[:2] @ decay).outer(decay)
    longer = left.norm().maximum(right.norm())
    return float((left @ right / (left.norm() * longer)).nan_to_num()) ** _STEEPNESS


def _products(weight: Tensor, change: Tensor, units: int) -> Tensor:
    """Return each unit's <w, d>, -|d|^2 / 2 and |w|^2."""
    w, d = weight.reshape(units, -1).float(), change.reshape(units, -1)
    dot = torch.linalg.vecdot
    return torch.stack([dot(w, d), -dot(d, d) / 2, dot(w, w)]).double()
