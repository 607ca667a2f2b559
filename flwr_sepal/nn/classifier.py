"""One view of any image classifier: pixels in 0..1 go in, logits come out."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from flwr_sepal.errors import UnsearchableError
from flwr_sepal.nn.copying import copy_model
from flwr_sepal.nn.habits import Habits, is_float32
from flwr_sepal.nn.images import Examples, Shape
from flwr_sepal.nn.outputs import Output, log_probabilities  # noqa: F401
from flwr_sepal.nn.runtime import with_gradients
from flwr_sepal.nn.weights import Weights, is_statistic, parameter_keys

Statistic = float | Sequence[float]
"""A normalization constant: one number, or one for each channel."""

_BATCH = 256


def channelwise(value: Statistic) -> Tensor:
    """Shape a normalization constant so that it broadcasts over NCHW images."""
    return torch.as_tensor(value, dtype=torch.float32).view(-1, 1, 1)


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


class _Fixed(set[str]):
    """The keys that a model's `state_dict` leaves out, and the hook that does so."""

    def __call__(self, model: nn.Module, state: Weights, prefix: str, metadata: object) -> None:
        for key in self:
            state.pop(prefix + key, None)


class Classifier(nn.Module):
    """A private, frozen float32 copy of a model, into which a defense loads the weights it studies.

    The model may return logits, log-probabilities, or a softmax or sigmoid of logits, alone or
    among other outputs, and a single one for two classes. `output` picks them where that is
    unclear. It may expect inputs normalized with `mean` and `std`.

    `is_plain` says that the model itself takes float32 and returns just a column for each class.
    `multi_label` says that each logit stands alone, so that its level matters, not only its rank.
    `fixed` names the entries that `fix_all_but` has taken out of the state.
    """

    mean: Tensor
    std: Tensor

    @with_gradients()
    def __init__(
        self,
        model: nn.Module,
        shape: Shape,
        mean: Statistic = 0.0,
        std: Statistic = 1.0,
        output: Output | None = None,
    ) -> None:
        super().__init__()
        self.model, self.shape = copy_model(model).cpu().float(), shape
        self.register_buffer("mean", channelwise(mean).clone())
        self.register_buffer("std", channelwise(std).clone())
        self._normalizes = bool((self.mean != 0).any() or (self.std != 1).any())
        self.fixed = _Fixed()
        self.eval()
        greys = torch.linspace(0, 1, 3).view(3, 1, 1, 1).expand(3, *shape)
        self.habits = Habits.of(self.model, model, (greys - self.mean) / self.std, output)
        channels_last(self, shape)
        reading = self.habits.reading
        self.classes, self.returns_probabilities = reading.classes, reading.softmax
        self.multi_label = reading.sigmoid is not None and reading.columns > 1
        self.is_plain = reading.bare and not output and is_float32(model)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy_model(vars(self), memo))
        return twin._hide_fixed()

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def forward(self, images: Tensor) -> Tensor:
        inputs = (images - self.mean) / self.std if self._normalizes else images
        return self.habits.logits(self.model, inputs)

    def require_gradients(self) -> None:
        """Refuse a model that no search can follow back to the pixels."""
        if self.habits.obstacle:
            raise UnsearchableError(
                "a trigger search needs the gradient of the class scores in the pixels, and "
                f"{self.habits.obstacle}; pass the bare model, in differentiable torch "
                "operations, or choose a defense that searches for no trigger"
            )

    def fix_all_but(self, keys: Collection[str]) -> Self:
        """Make every other entry a constant, which `weights`, the model's `state_dict` and
        `parameter_keys` leave out, and which neither `load` nor training changes."""
        self.fixed.clear()
        self.fixed.update(self.weights.keys() - keys)
        return self._hide_fixed()

    def _hide_fixed(self) -> Self:
        """A copy of a compiled model comes without its hooks."""
        if self.fixed and self.fixed not in self.model._state_dict_hooks.values():
            nn.Module.register_state_dict_post_hook(self.model, self.fixed)
        return self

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

    def divergence(self, logits: Tensor, taught: Tensor) -> Tensor:
        """Return the mean cross-entropy of some logits against those that they should be like.

        A softmax ignores a shift of all logits, which changes a multi-label model's answers.
        """
        if self.multi_label:
            errors = functional.binary_cross_entropy_with_logits(logits, taught.sigmoid())
            return self.classes * errors
        return functional.cross_entropy(logits, taught.softmax(1))

    @contextmanager
    def trainable(self) -> Iterator[Self]:
        """Unfreeze the model, apart from what is fixed, for the length of the block.

        Only single layers, such as BatchNorm and dropout, enter training mode. The modules around
        them return what they do in evaluation, without auxiliary heads.
        """
        try:
            for module in self.train().modules():
                module.training &= module is not self.model and not list(module.children())
            for layer in {key.rpartition(".")[0] for key in filter(is_statistic, self.fixed)}:
                self.model.get_submodule(layer).eval()
            state = self.model.state_dict(keep_vars=True)
            for key in parameter_keys(self.model):
                state[key].requires_grad_(state[key].is_floating_point())
            with with_gradients():
                yield self
        finally:
            self.eval().requires_grad_(False).zero_grad()
