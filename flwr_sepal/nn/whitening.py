"""Keep the part of a change in weights that some other changes say nothing about.

The rows of a layer's update are sums of the inputs that it was trained on. So the rows R of some
nodes' updates span the inputs that those nodes have, and ``change @ inverse(I + R'R / ridge)``
damps what acts on such inputs. What is left acts on inputs that they never see, as a trigger is.
"""

from collections.abc import Sequence

import torch
from torch import Size, Tensor

_MOST_ROWS = 1024  # of a layer wider than this, which bounds the time of the solve


class Whitener:
    """`references` has a row for each change, laid out as tensors of the given `shapes`.

    `ridge` is relative to a layer's mean eigenvalue; a lower one damps more. Biases and other
    vectors have no input side, and come out as zero.
    """

    def __init__(self, references: Tensor, shapes: Sequence[Size], ridge: float) -> None:
        self._shapes, self._sizes = shapes, [shape.numel() for shape in shapes]
        self._layers = [
            _Layer(piece.reshape(len(references) * shape[0], -1), ridge) if len(shape) > 1 else None
            for shape, piece in zip(shapes, references.split(self._sizes, 1), strict=True)
        ]

    @property
    def largest_layer(self) -> slice:
        """Where in a change the layer with the most weights lies."""
        row = max(range(len(self._sizes)), key=lambda r: bool(self._layers[r]) * self._sizes[r])
        return slice(sum(self._sizes[:row]), sum(self._sizes[: row + 1]))

    def __call__(self, change: Tensor) -> Tensor:
        pieces = zip(self._layers, self._shapes, change.split(self._sizes), strict=True)
        return torch.cat(
            [
                layer(piece.view(shape[0], -1)).flatten() if layer else torch.zeros_like(piece)
                for layer, shape, piece in pieces
            ]
        )


class _Layer:
    """Solves in the smaller of the two spaces, by the Woodbury identity."""

    def __init__(self, rows: Tensor, ridge: float) -> None:
        if min(rows.shape) > _MOST_ROWS:
            rows = rows[:: -(-len(rows) // _MOST_ROWS)]
        self._rows = rows / (rows.norm() * (ridge / rows.shape[1]) ** 0.5).clamp_min(1e-30)
        self._dual = len(rows) < rows.shape[1]
        gram = self._rows @ self._rows.T if self._dual else self._rows.T @ self._rows
        gram.diagonal().add_(1)
        self._factor = torch.linalg.cholesky_ex(gram)[0]

    def __call__(self, change: Tensor) -> Tensor:
        if self._dual:
            kept: Tensor = (
                change - torch.cholesky_solve(self._rows @ change.T, self._factor).T @ self._rows
            )
            return kept
        return torch.cholesky_solve(change.T, self._factor).T
