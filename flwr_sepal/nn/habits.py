"""Learn from trial passes what a model's code does, and run it so that a search is not misled."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from flwr_sepal.errors import SetupError
from flwr_sepal.nn.outputs import Output, Reading
from flwr_sepal.nn.overrides import KeepFloat32, KeepGradients, SigmoidInputs
from flwr_sepal.nn.tracing import Trace, tensors_in


@dataclass(frozen=True)
class Habits:
    """What a model needs around its forward pass. An ordinary one needs nothing."""

    output: Output | None = None
    reading: Reading = field(default_factory=Reading)
    compiled: bool = False
    """It went through `torch.compile`, which would compile anew for each kind of pass."""
    casts: bool = False
    """It casts its inputs to the type that its weights had."""
    overwrites: bool = False
    """It writes to its inputs."""
    caches: bool = False
    """It keeps values that it derived from its weights, until `train()` is called."""
    freezes: bool = False
    """It computes under `no_grad` or in inference mode."""
    detaches: bool = False
    """It detaches every path from the pixels to its scores."""
    obstacle: str = ""
    """Why there is no gradient in the pixels even so."""

    @classmethod
    def of(
        cls, model: nn.Module, original: nn.Module, inputs: Tensor, output: Output | None
    ) -> Self:
        """Study `model`, a float32 copy of `original` in evaluation mode, and freeze it."""
        habits = cls(output, compiled=any(hasattr(each, "_orig_mod") for each in model.modules()))
        try:
            habits, first = habits._first_pass(model, inputs)
        except SetupError:
            if is_float32(original):
                raise
            habits, first = replace(habits, casts=True)._first_pass(model, inputs)
        if any(first.readers(each) for each in original.parameters()):
            raise SetupError(
                "a copy of the model still computes with the original's weights, through a lambda "
                "or an inner function; make that a method or a module"
            )
        set_trainable(model, False)
        return habits._with_caches(model, inputs, first)._with_gradients(model, inputs)

    def logits(self, model: nn.Module, inputs: Tensor) -> Tensor:
        return self.reading.logits(*self._run(model, inputs, self.reading.sigmoid is not None))

    def _run(
        self, model: nn.Module, inputs: Tensor, sigmoids: bool
    ) -> tuple[Any, Sequence[Tensor]]:
        if self.caches:
            _empty_caches(model)
        with ExitStack() as overrides:
            if self.compiled:
                overrides.enter_context(torch.compiler.set_stance("force_eager"))
            if self.casts:
                overrides.enter_context(KeepFloat32())
            if self.freezes and torch.is_grad_enabled():
                overrides.enter_context(KeepGradients(self.detaches))
            seen = overrides.enter_context(SigmoidInputs()).seen if sigmoids else ()
            outputs = model(inputs.clone() if self.overwrites else inputs)
            return self._picked(outputs), seen

    def _picked(self, outputs: Any) -> Any:
        try:
            return self.output(outputs) if self.output else outputs
        except (AttributeError, LookupError, TypeError) as error:
            raise SetupError(
                f"output= fails on the {type(outputs).__name__} that the model returns "
                f"in evaluation mode: {error!r}"
            ) from error

    def _first_pass(self, model: nn.Module, inputs: Tensor) -> tuple[Self, Trace]:
        shown = inputs.clone()
        _empty_caches(model)
        with _explained(inputs), torch.no_grad(), Trace() as trace:
            outputs, sigmoids = self._run(model, shown, True)
        habits = replace(self, overwrites=not shown.equal(inputs))
        if len(list(tensors_in(outputs))) > 1:  # their histories tell heads from features
            set_trainable(model, True)
            with _explained(inputs):
                outputs, sigmoids = replace(habits, freezes=True)._run(model, inputs, True)
        return replace(habits, reading=Reading.of(outputs, len(inputs), sigmoids)), trace

    def _with_caches(self, model: nn.Module, inputs: Tensor, first: Trace) -> Self:
        """A weight that only the first pass reads has gone into a cache."""
        for habits in (self, replace(self, caches=True)):
            with _explained(inputs), torch.no_grad(), Trace() as again:
                habits.logits(model, inputs)
            named = model.named_parameters()
            stale = [key for key, each in named if first.readers(each) and not again.readers(each)]
            if not stale:
                return habits
        raise SetupError(
            f"the model reads {stale[0]!r} in its first pass only, so it would ignore new weights; "
            "turn its cache off, or empty it in train()"
        )

    def _with_gradients(self, model: nn.Module, inputs: Tensor) -> Self:
        """Override as little as gives the whole gradient. A cut may be deliberate: where it
        rounds, as in a straight-through estimator, the true gradient is zero."""
        through = replace(self, freezes=True)
        try:
            with Trace() as trace:
                plain = self.logits(model, inputs.clone().requires_grad_()).requires_grad
            if any(step.cut for step in trace.steps):
                slope = through._slope(model, inputs)
                if slope is not None and (slope.any() or not plain):
                    return through
            for habits in (self, replace(through, detaches=True)):
                if habits._slope(model, inputs) is not None:
                    return habits
        except Exception as error:
            return replace(self, obstacle=f"taking it fails ({error})")
        return replace(self, obstacle="this model has none")

    def _slope(self, model: nn.Module, inputs: Tensor) -> Tensor | None:
        leaf = inputs.clone().requires_grad_()
        scores = self.logits(model, leaf)[:, -1].sum()
        return torch.autograd.grad(scores, leaf, allow_unused=True)[0] if scores.grad_fn else None


def is_float32(model: nn.Module) -> bool:
    return all(each.dtype == torch.float32 for each in _floats(model))


def _floats(model: nn.Module) -> Iterator[Tensor]:
    return (each for each in model.parameters() if each.is_floating_point())


def set_trainable(model: nn.Module, trained: bool) -> None:
    """Unlike `requires_grad_`, this suits integer weights."""
    for weight in _floats(model):
        weight.requires_grad_(trained)


def _empty_caches(model: nn.Module) -> None:
    modes = [(module, module.training) for module in model.modules()]
    model.train()
    model.eval()
    for module, training in modes:
        module.training = training


@contextmanager
def _explained(inputs: Tensor) -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except Exception as error:
        raise SetupError(
            f"the model fails on images of shape {tuple(inputs.shape[1:])} "
            f"(channels, height, width): {error}"
        ) from error
