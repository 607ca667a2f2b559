"""The few numbers that bounds need of an update, read from state dicts alone."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from flwr_sepal.defense import signs
from flwr_sepal.defense.conduct import cosine
from flwr_sepal.nn.weights import Weights

_BUCKETS = 4093  # a prime, so that the rows of a layer do not fall into the same buckets
_LEAST_SCALE = 0.02  # of a weight, for models that start at zero
_BLOCK, _MOST_OUTPUTS = (32, 512), 1000  # rows and columns, and rows, that are read
_LEAST_PAIRS = 200  # of rows
_LEAST_ERASED, _LEAST_SHRUNK = 16, 1000  # weights of a layer, and of a model
_NOISE, _TRAINED = 1.3, 2.0  # of `Measures.structure`
_TOWARD_ZERO, _SHRUNK = -0.9, 0.25  # a cosine with the model; a share of its norm


@dataclass(frozen=True)
class Measures:
    """How one update's parameters differ from the global model's."""

    lengths: Tensor
    """The norm of the change in each parameter tensor."""
    direction: Tensor
    """A sketch of the change in the parameters, of length 1 or 0."""
    structure: float | None
    """How correlated the changes in a layer's rows are, where independent noise gives 1."""
    sharpening: float
    """How directly the update widens the gaps between the output layer's rows, as a cosine."""
    skew: float
    """From 1, if each input of that layer comes to speak for one class, to -1, if against one."""
    balance: float
    """From 1, if it keeps that layer and the one before in balance as SGD does, to -1."""
    erased: str
    """What the update set to zero, or moved straight toward it, if anything."""

    @property
    def length(self) -> float:
        return float(self.lengths.norm())

    @property
    def noise(self) -> bool:
        return self.structure is not None and self.structure < _NOISE

    @property
    def trained(self) -> bool:
        return self.structure is not None and self.structure > _TRAINED


class Ruler:
    """Measures updates against one global model. Sketches with the same `seed` are comparable."""

    def __init__(self, model: Weights, keys: Sequence[str], seed: int) -> None:
        self.model, self.keys = model, keys
        self.sizes = torch.tensor([model[key].numel() for key in keys])
        count = int(self.sizes.sum())
        self._rows = torch.zeros(math.ceil(count / _BUCKETS), _BUCKETS)
        self._pieces = self._rows.view(-1)[:count].split(self.sizes.tolist())
        generator = torch.Generator().manual_seed(seed)
        self._signs = torch.randint(2, (len(self._rows),), generator=generator) * 2.0 - 1
        for piece, key in zip(self._pieces, keys, strict=True):
            piece.copy_(model[key].flatten())
        self.norm = max(float(self._rows.norm()), _LEAST_SCALE * math.sqrt(count))
        self.position = self._sketch()
        self._output = next((key for key in reversed(keys) if model[key].ndim > 1), None)
        depth = keys.index(self._output) + 1 if self._output else 0
        self._up_to_output = [model[key] for key in keys[:depth]]
        # Then all that sites differ in may lie along one direction, with either sign.
        self.two_classes = self._output is not None and len(model[self._output]) <= 2

    def measure(self, weights: Weights) -> Measures:
        changes = [
            torch.sub(weights[key], self.model[key], out=piece.view(self.model[key].shape))
            for piece, key in zip(self._pieces, self.keys, strict=True)
        ]
        lengths = torch.stack([change.norm() for change in changes]).double()
        direction = functional.normalize(self._sketch().double(), dim=0, eps=1e-30).float()
        erased = self._erased(weights, float(lengths.norm()), direction)
        rows, change = self._output_layer(weights)
        balance = signs.balance(self._up_to_output, changes[: len(self._up_to_output)])
        shown = signs.sharpening(rows, change), signs.skew(change), balance
        return Measures(lengths, direction, _structure(changes), *shown, erased)

    def _output_layer(self, weights: Weights) -> tuple[Tensor, Tensor]:
        """Return its weights and their change, less what all classes share."""
        if self._output is None:
            return torch.zeros(1, 1), torch.zeros(1, 1)
        rows = self.model[self._output][:_MOST_OUTPUTS].flatten(1).double()
        change = weights[self._output][:_MOST_OUTPUTS].flatten(1) - rows
        if len(rows) > 1:
            rows, change = rows - rows.mean(0), change - change.mean(0)
        return rows, change

    def _erased(self, weights: Weights, length: float, direction: Tensor) -> str:
        """Training may take a small model toward zero, and a bias to it."""
        for key in self.keys:
            layer = self.model[key].numel() >= _LEAST_ERASED and "bias" not in key
            if layer and not weights[key].any() and self.model[key].any():
                return repr(key)
        far = self.sizes.sum() >= _LEAST_SHRUNK and length > _SHRUNK * self.norm
        return (
            "much of the model" if far and cosine(direction, self.position) < _TOWARD_ZERO else ""
        )

    def _sketch(self) -> Tensor:
        """A count sketch: it keeps inner products, with an error of about 0.016 in a cosine."""
        return self._signs @ self._rows


def _structure(changes: Iterable[Tensor]) -> float | None:
    """Gradients of a layer's rows share their inputs. Between rows of n independent values, the
    squared cosine has mean 1/n. None if the model has too few rows to tell."""
    total, pairs = 0.0, 0
    for change in changes:
        if change.ndim > 1:
            block = change.flatten(1)[: _BLOCK[0], : _BLOCK[1]].double()
            rows = functional.normalize(block[block.any(1)], eps=1e-30)
            total += float((rows @ rows.T).triu(1).square().sum()) * block.shape[1]
            pairs += math.comb(len(rows), 2)
    return total / pairs if pairs >= _LEAST_PAIRS else None
