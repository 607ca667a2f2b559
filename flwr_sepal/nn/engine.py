"""Run several models of one architecture side by side, within the memory that is free."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.folding import Folded
from flwr_sepal.nn.weights import Weights

Model = Callable[[Tensor], Tensor]

_CPU_BYTES, _CPU_IMAGES = 256 << 20, 256  # larger batches leave the caches, and run slower


@dataclass(frozen=True)
class Panel:
    """`run` takes images shaped (models, images, ...) and returns each model's logits."""

    size: int
    run: Model

    @classmethod
    def of(cls, models: Sequence[Model]) -> "Panel":
        def run(images: Tensor) -> Tensor:
            return torch.stack([model(own) for model, own in zip(models, images, strict=True)])

        return cls(len(models), run)


def _bytes_kept(classifier: Classifier) -> int:
    """Return what a backward pass keeps of each image."""

    def kept(count: int) -> int:
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.append(t.nbytes), lambda t: t
        ):
            classifier(torch.zeros(count, *classifier.shape).to(classifier.device).requires_grad_())
        return sum(sizes)

    return max(1, kept(3) - kept(2))


class Engine:
    """Makes quick, frozen models out of weights.

    With `stacked`, the default on a GPU, a panel's models run as one batch. On a CPU that is no
    faster than one after another.
    """

    def __init__(self, classifier: Classifier, stacked: bool | None = None) -> None:
        self._folded, self._device = Folded(classifier), classifier.device
        self._image_bytes, weights = _bytes_kept(classifier), classifier.model.state_dict()
        self._model_bytes = sum(value.nbytes for value in weights.values())
        self.stacked = False
        if self._device.type == "cuda" if stacked is None else stacked:
            with suppress(RuntimeError):  # vmap refuses models that branch on their input
                self._stack([weights] * 2).run(
                    torch.zeros(2, 2, *classifier.shape).to(self._device)
                )
                self.stacked = True

    def model(self, weights: Weights) -> Model:
        return partial(
            self._run, partial(self._folded, self._folded.fold(weights)), self._room(), 0
        )

    def panels(self, weights: Callable[[int], Weights], count: int, images: int) -> Iterator[Panel]:
        """Yield `count` models in as few panels as fit, when each is shown so many images."""
        width = max(1, self._room() // (images + self._model_bytes // self._image_bytes))
        for first in range(0, count, width):
            members = [weights(index) for index in range(first, min(count, first + width))]
            yield self._stack(members) if self.stacked else Panel.of(list(map(self.model, members)))

    def _stack(self, members: Sequence[Weights]) -> Panel:
        folded = [self._folded.fold(weights) for weights in members]
        stacked = {key: torch.stack([each[key] for each in folded]) for key in folded[0]}
        run = partial(torch.vmap(self._folded), stacked)
        return Panel(len(members), partial(self._run, run, max(1, self._room() // len(members)), 1))

    def _room(self) -> int:
        """Return how many images may be in a pass."""
        if self._device.type != "cuda":
            return max(1, min(_CPU_IMAGES, _CPU_BYTES // self._image_bytes))
        cached = torch.cuda.memory_reserved(self._device) - torch.cuda.memory_allocated(
            self._device
        )
        return max(
            1, (torch.cuda.mem_get_info(self._device)[0] + cached) // (4 * self._image_bytes)
        )

    def _run(self, model: Model, room: int, axis: int, images: Tensor) -> Tensor:
        """Gradients only steer a search, so a GPU takes them in half precision. Passes without
        them are evidence, and keep full precision."""
        if images.requires_grad:
            with torch.autocast("cuda", torch.bfloat16, enabled=images.is_cuda):
                return model(images).float()
        return torch.cat([model(part) for part in images.split(room, axis)], axis)
