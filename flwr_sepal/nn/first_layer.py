"""A quicker gradient with respect to images.

On a CPU, the backward pass through a convolution with one or three input channels takes several
times as long as the same sums written as a matrix product. A search is mostly that pass.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from flwr_sepal.nn.copying import replace_layer


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, layer: nn.Conv2d) -> Tensor:
        ctx.layer, ctx.weight, ctx.sides = layer, layer.weight, images.shape[2:]
        return nn.Conv2d.forward(layer, images)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, None]:
        layer = ctx.layer
        columns = ctx.weight.flatten(1).T.to(slope.dtype) @ slope.flatten(2)
        geometry = layer.kernel_size, layer.dilation, layer.padding, layer.stride
        return functional.fold(columns, ctx.sides, *geometry), None


class FirstLayer(nn.Conv2d):
    """A convolution that takes the quicker backward pass while its own weights are frozen."""

    @classmethod
    def of(cls, layer: nn.Conv2d) -> FirstLayer:
        """Share a layer's settings, weights and hooks."""
        twin = cls.__new__(cls)
        twin.__setstate__(layer.__getstate__())
        return twin

    def forward(self, input: Tensor) -> Tensor:
        searched = input.requires_grad and torch.is_grad_enabled()
        trained = self.weight.requires_grad or (self.bias is not None and self.bias.requires_grad)
        if searched and input.is_cpu and input.ndim == 4 and not trained:
            return _Convolve.apply(input, self)  # type: ignore[no-any-return]
        return super().forward(input)


def quicken(model: nn.Module) -> None:
    """Replace the plain convolutions of images inside a model by quicker ones."""
    for layer in list(model.modules())[1:]:
        if (
            type(layer) is nn.Conv2d
            and layer.in_channels <= 3
            and (layer.groups, layer.padding_mode) == (1, "zeros")
            and not isinstance(layer.padding, str)
        ):
            replace_layer(model, layer, FirstLayer.of(layer))
