"""Find the class scores in whatever a model returns, and turn them into logits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from flwr_sepal.errors import SetupError, UnsearchableError
from flwr_sepal.nn.tracing import Place, tensors_in

Output = Callable[[Any], Tensor]
"""Takes what a model returns, and gives its logits or probabilities with a row for each image."""

_REMEDY = (
    "pass output=, a function from what the model returns to its class scores, "
    "or wrap the model so that it returns them"
)


def are_probabilities(outputs: Tensor) -> bool:
    """Tell whether a model's outputs already went through a softmax."""
    return bool((outputs >= 0).all() and ((outputs.sum(1) - 1).abs() < 1e-3).all())


def log_probabilities(probabilities: Tensor) -> Tensor:
    """Take the logarithm, which serves as logits, without reaching minus infinity."""
    return probabilities.clamp_min(1e-30).log()


@dataclass(frozen=True)
class Reading:
    """Where a model's class scores lie in its outputs, and what was last done to them.

    `sigmoid` is the position, from the end, of the sigmoid that gave them among the model's.
    `bare` says that the outputs are one matrix with a column for each class, and nothing else.
    """

    place: Place = ()
    columns: int = 0
    softmax: bool = False
    sigmoid: int | None = None
    bare: bool = True

    @classmethod
    def of(cls, outputs: Any, count: int, sigmoid_inputs: Sequence[Tensor] = ()) -> Self:
        """Study the outputs for `count` images. Gradient history helps to choose among several."""
        place, scores = _class_scores(outputs, count)
        bare = not place and scores.ndim == 2 and scores.shape[1] > 1
        scores = scores.detach().reshape(count, -1).float()
        for position, logits in enumerate(reversed(sigmoid_inputs), 1):
            if logits.sigmoid().flatten().float().equal(scores.flatten()):
                return cls(place, scores.shape[1], False, -position, bare)
        softmax = scores.shape[1] > 1 and are_probabilities(scores)
        return cls(place, scores.shape[1], softmax, None, bare)

    @property
    def classes(self) -> int:
        return max(2, self.columns)

    def logits(self, outputs: Any, sigmoid_inputs: Sequence[Tensor] = ()) -> Tensor:
        """Return a column for each class. One logit z becomes (0, z), with the same odds."""
        if self.sigmoid is not None:
            scores = sigmoid_inputs[self.sigmoid]
        else:
            scores = dict(tensors_in(outputs))[self.place] if self.place else outputs
        scores = (scores if scores.ndim == 2 else scores.reshape(-1, self.columns)).float()
        if self.columns == 1:
            return torch.cat([torch.zeros_like(scores), scores], 1)
        return log_probabilities(scores) if self.softmax else scores


def _class_scores(outputs: Any, count: int) -> tuple[Place, Tensor]:
    """Prefer what is called logits, and pass over auxiliary heads and features."""
    found = dict(tensors_in(outputs))
    rows = {
        place: each
        for place, each in found.items()
        if each.is_floating_point() and each.shape[:1] == (count,) and each.shape[2:].numel() == 1
    }
    rows = {place: each for place, each in rows.items() if "aux" not in str(place).lower()}
    rows = {place: each for place, each in rows.items() if place[-1:] == ("logits",)} or rows
    if len(rows) == 1:
        return rows.popitem()
    weights = {place: _weights_behind(each) for place, each in rows.items()}
    heads = [
        place for place in rows if not any(weights[place] < other for other in weights.values())
    ]
    widths = {place: each[0].numel() for place, each in rows.items()}
    # What is both later and wider than another output may as well be a decoder's image.
    if len({widths[place] for place in heads}) == 1 and (
        heads[0] == next(iter(rows)) or widths[heads[0]] == min(widths.values())
    ):
        return heads[0], rows[heads[0]]
    shapes = ", ".join(str(list(each.shape)) for each in found.values()) or "no tensor"
    fault = "it is unclear which holds the class scores" if rows else "no column for each class"
    error = SetupError if rows else UnsearchableError
    raise error(f"for {count} images the model returns {shapes}: {fault}; {_REMEDY}")


def _weights_behind(tensor: Tensor) -> set[Any]:
    """Return the leaves of a tensor's history. A head's hold all those of its features."""
    seen, pending = set(), [tensor.grad_fn]
    while pending:
        if (node := pending.pop()) and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return {node for node in seen if not node.next_functions}
