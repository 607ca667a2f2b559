"""Private inputs on which models are compared. They need no data and no BatchNorm."""

import torch
from torch import Tensor
from torch.nn import functional

from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.nn.images import Examples, Shape


def unit(images: Tensor) -> Tensor:
    """Scale each image to length 1."""
    return functional.normalize(images.flatten(1).nan_to_num(0, 0, 0)).view_as(images)


def make_blobs(count: int, shape: Shape) -> Tensor:
    """Return grainy blobs, from nearly black to bright, so that a trigger shows on some of them."""
    coarse = torch.randn(count, 1, 7, 7) + 0.5 * (shape[0] > 1) * torch.randn(count, shape[0], 7, 7)
    blobs: Tensor = functional.interpolate(coarse, shape[1:], mode="bilinear")
    blobs = 0.5 * (blobs + 0.3 * torch.randn(count, *shape))
    brightness, contrast = torch.rand(2, count, 1, 1, 1).unbind()
    return ((blobs + brightness - 0.5) * 1.5 * contrast).clamp(0, 1)


def spread_labels(count: int, classes: int) -> Tensor:
    """Return labels that go through the classes evenly, in the same order every time."""
    return torch.arange(count) * max(1, classes // count) % classes


def make_lookalikes(classifier: Classifier, count: int) -> Examples:
    """Return dim blobs, each nudged along smoothed gradients until the model sees a class in it."""
    labels = spread_labels(count, classifier.classes).to(classifier.device)
    images = make_blobs(count, classifier.shape).to(classifier.device) / 2
    stride = images[0].numel() ** 0.5 / 24
    for _ in range(8):
        errors = functional.cross_entropy(
            classifier(images.requires_grad_()), labels, reduction="none"
        )
        (slope,) = torch.autograd.grad(errors.sum(), images)
        step = unit(functional.avg_pool2d(slope, 3, 1, 1)) * (errors > 0.1).view(-1, 1, 1, 1)
        images = (images.detach() - stride * step).clamp(0, 1)
    return Examples(images, labels)
