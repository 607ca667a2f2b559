"""Self-attention distillation from shallow layers to deep ones (FLSAD, 4.3)."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional


@contextmanager
def stage_outputs(model: nn.Module) -> Iterator[dict[tuple[int, ...], Tensor]]:
    """Collect the last feature map at each resolution of one forward pass, shallow to deep.

    Only layers from the first convolution on count, and only maps of more than one pixel. That
    finds the stages of plain, VGG-like and residual networks without naming any layer.
    """
    maps: dict[tuple[int, ...], Tensor] = {}

    def keep(layer: nn.Module, _: object, output: object) -> None:
        started = maps or isinstance(layer, nn.Conv2d)
        if started and isinstance(output, Tensor) and output.ndim == 4 and output[0, 0].numel() > 1:
            maps[tuple(output.shape[2:])] = output

    with ExitStack() as hooks:
        for layer in model.modules():
            hooks.enter_context(layer.register_forward_hook(keep))
        yield maps


def attention_map(activations: Tensor) -> Tensor:
    """Sum the squared activations over channels: NCHW to N1HW."""
    return activations.square().sum(1, keepdim=True)


def attention_loss(stages: list[Tensor]) -> Tensor:
    """Sum, over neighbouring stages, the squared distance between unit-length attention maps.

    The deeper map is resized to the shallower one, which teaches and receives no gradient.
    """
    total = stages[0].new_zeros(())
    for shallow, deep in pairwise(map(attention_map, stages)):
        resized = functional.interpolate(deep, shallow.shape[2:], mode="bilinear")
        student, teacher = (functional.normalize(a.flatten(1)) for a in (resized, shallow.detach()))
        total = total + (student - teacher).square().sum(1).mean()
    return total
