"""Read what any model computes inside, without knowing its architecture."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn


@contextmanager
def layer_inputs(
    model: nn.Module, kinds: tuple[type[nn.Module], ...]
) -> Iterator[list[tuple[nn.Module, Tensor]]]:
    """Collect each layer of the given kinds with its input, in the order of the forward pass."""
    seen: list[tuple[nn.Module, Tensor]] = []
    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, kinds):
                hooks.enter_context(
                    layer.register_forward_pre_hook(lambda at, args: seen.append((at, args[0])))
                )
        yield seen


def outputs_and_features(model: nn.Module, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Run the model, and also return its features: the input of its last weighted layer."""
    with layer_inputs(model, (nn.Linear, nn.Conv2d)) as seen:
        outputs = model(inputs)
    return outputs, seen[-1][1].flatten(1)
