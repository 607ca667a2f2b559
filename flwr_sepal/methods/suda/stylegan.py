"""A StyleGAN2 generator that is never trained (Karras et al., 2020).

Its layers are the published ones: a normalized latent, a mapping layer, a constant input,
modulated and demodulated convolutions, noise added after each, and an image summed over
resolutions. The noise has gain 1, since the usual initial gain of 0 would silence it.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

STYLE_SIZE = 64
_WIDTH = 32


def _activate(values: Tensor) -> Tensor:
    return functional.leaky_relu(values, 0.2) * math.sqrt(2)


def _double(images: Tensor) -> Tensor:
    return functional.interpolate(images, scale_factor=2, mode="bilinear")


class ModulatedConvolution:
    """A convolution whose input channels each image's style scales."""

    def __init__(self, inputs: int, outputs: int, size: int, *, demodulate: bool) -> None:
        self.affine = torch.randn(STYLE_SIZE, inputs) / math.sqrt(STYLE_SIZE)
        self.weight = torch.randn(outputs, inputs, size, size) / math.sqrt(inputs * size * size)
        self.demodulate = demodulate

    def __call__(self, images: Tensor, styles: Tensor) -> Tensor:
        gains = styles @ self.affine + 1
        result = functional.conv2d(images * gains[..., None, None], self.weight, padding="same")
        if not self.demodulate:
            return result
        energy = gains.square() @ self.weight.square().sum((2, 3)).T
        return result * (energy + 1e-8).rsqrt()[..., None, None]


class StyleGAN2:
    """Turn latents into square images whose side is the first power of two from `side` up."""

    def __init__(self, channels: int, side: int) -> None:
        self.mapping = torch.randn(STYLE_SIZE, STYLE_SIZE) / math.sqrt(STYLE_SIZE)
        self.constant = torch.randn(1, _WIDTH, 4, 4)
        self.stages = [
            (
                [
                    ModulatedConvolution(_WIDTH, _WIDTH, 3, demodulate=True)
                    for _ in range(2 if stage else 1)
                ],
                ModulatedConvolution(_WIDTH, channels, 1, demodulate=False),
            )
            for stage in range(max(1, math.ceil(math.log2(side)) - 1))
        ]

    def __call__(self, latents: Tensor) -> Tensor:
        """Generate one image for each latent. The images of one call share their layer noise."""
        styles = _activate(functional.rms_norm(latents, [STYLE_SIZE]) @ self.mapping)
        features, image = self.constant, None
        for convolutions, to_image in self.stages:
            if image is not None:
                features = _double(features)
            for convolution in convolutions:
                features = _activate(
                    convolution(features, styles) + torch.randn(features.shape[2:])
                )
            layer = to_image(features, styles)
            image = layer if image is None else _double(image) + layer
        assert image is not None
        return image
