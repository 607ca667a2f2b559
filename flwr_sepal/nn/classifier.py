"""One view of any image classifier: pixels in 0..1 go in, logits come out."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Self

import torch
from torch import Tensor, nn

from flwr_sepal.errors import SetupError
from flwr_sepal.nn.images import Examples, Shape
from flwr_sepal.nn.weights import Weights

Statistic = float | Sequence[float]
"""A normalization constant: one number, or one for each channel."""

_BATCH = 256


def channelwise(value: Statistic) -> Tensor:
    """Shape a normalization constant so that it broadcasts over NCHW images."""
    return torch.as_tensor(value, dtype=torch.float32).view(-1, 1, 1)


def are_probabilities(outputs: Tensor) -> bool:
    """Tell whether a model's outputs already went through a softmax."""
    return bool((outputs >= 0).all() and ((outputs.sum(1) - 1).abs() < 1e-3).all())


def log_probabilities(probabilities: Tensor) -> Tensor:
    """Take the logarithm, which serves as logits, without reaching minus infinity."""
    return probabilities.clamp_min(1e-30).log()


def channels_last(model: nn.Module, shape: Shape) -> nn.Module:
    """Switch a model to the faster memory layout, unless it relies on the usual one."""
    was_training = model.training
    with torch.no_grad(), suppress(Exception):  # `Classifier` explains a model that cannot run
        if any(map(nn.parameter.is_lazy, model.parameters())):
            model.eval()(torch.zeros(2, *shape))
        try:
            model.eval().to(memory_format=torch.channels_last)(torch.zeros(2, *shape))
        except Exception:  # typically `view` on a feature map
            model.to(memory_format=torch.contiguous_format)
    return model.train(was_training)


class Classifier(nn.Module):
    """A private, frozen copy of a model, into which a defense loads the weights it studies.

    The model may return logits, log-probabilities or probabilities, and may expect inputs
    normalized with `mean` and `std`.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, model: nn.Module, shape: Shape, mean: Statistic = 0.0, std: Statistic = 1.0
    ) -> None:
        super().__init__()
        self.model = channels_last(copy.deepcopy(model).cpu(), shape)
        self.shape = shape
        self.register_buffer("mean", channelwise(mean))
        self.register_buffer("std", channelwise(std))
        self._normalizes = bool((self.mean != 0).any() or (self.std != 1).any())
        self.returns_probabilities = False
        self.eval().requires_grad_(False)
        try:
            outputs = self(torch.linspace(0, 1, 3).view(3, 1, 1, 1).expand(3, *shape).clone())
        except Exception as error:
            raise SetupError(
                f"the model fails on images of shape {shape} (channels, height, width): {error}"
            ) from error
        if not isinstance(outputs, Tensor) or outputs.ndim != 2 or outputs.shape[1] < 2:
            raise SetupError("the model must return one tensor with a column for each class")
        self.classes = outputs.shape[1]
        self.returns_probabilities = are_probabilities(outputs)

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def forward(self, images: Tensor) -> Tensor:
        outputs: Tensor = self.model(
            (images - self.mean) / self.std if self._normalizes else images
        )
        return log_probabilities(outputs) if self.returns_probabilities else outputs

    @property
    def weights(self) -> Weights:
        """The model's own tensors, not copies."""
        return self.model.state_dict()

    def load(self, weights: Weights) -> Self:
        for key, tensor in self.weights.items():  # far quicker than load_state_dict
            tensor.copy_(weights[key])
        return self

    @torch.no_grad()
    def logits(self, images: Tensor) -> Tensor:
        """Run any number of images, a batch at a time."""
        return torch.cat([self(batch.to(self.device)) for batch in images.split(_BATCH)])

    def predict(self, images: Tensor) -> Tensor:
        return self.logits(images).argmax(1).to(images.device)

    def accuracy(self, examples: Examples) -> float:
        """Return the share of examples classified right, from 0 to 1."""
        return int((self.predict(examples.images) == examples.labels).sum()) / len(examples)

    @contextmanager
    def trainable(self) -> Iterator[Self]:
        """Unfreeze the model for the length of the block."""
        try:
            yield self.train().requires_grad_(True)
        finally:
            self.eval().requires_grad_(False).zero_grad()
