"""Check the model and clean images that a caller hands over, and name each problem."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from flwr_sepal.errors import SetupError
from flwr_sepal.nn.classifier import Classifier, Statistic, channelwise
from flwr_sepal.nn.images import Examples, Shape
from flwr_sepal.nn.runtime import default_device

_SLACK = 0.1  # resizing and rounded constants leave pixels a little outside 0..1


def as_classifier(model: nn.Module, shape: Shape, mean: Statistic, std: Statistic) -> Classifier:
    if problems := list(_model_problems(model, shape, mean, std)):
        raise SetupError(*problems)
    channels, height, width = shape
    return Classifier(model, (channels, height, width), mean, std).to(default_device())


def _model_problems(model: object, shape: Shape, mean: Statistic, std: Statistic) -> Iterator[str]:
    if not isinstance(model, nn.Module):
        yield "model must be an instance of torch.nn.Module; pass Net() rather than Net"
    sides = list(shape) if isinstance(shape, Sequence) else []
    if len(sides) != 3 or not all(isinstance(side, int) and side > 0 for side in sides):
        yield f"input_shape={shape!r} must be (channels, height, width), such as (1, 28, 28)"
    elif not {len(channelwise(mean)), len(channelwise(std))} <= {1, sides[0]}:
        yield f"mean and std must each be one number, or one for each of the {sides[0]} channels"
    if not ((channelwise(std) > 0).all() and channelwise(mean).isfinite().all()):
        yield f"std={std!r} must be positive, and mean={mean!r} a number"


def as_pixels(images: Tensor, labels: Tensor, classifier: Classifier, source: str) -> Examples:
    """Return examples in 0..1, from bytes, from floats in 0..1, or from normalized floats.

    Normalized images always leave 0..1, since some pixels lie under the mean.
    """
    images, labels = torch.as_tensor(images).detach(), torch.as_tensor(labels)
    labels, problems = labels[:, 0] if labels.shape[1:] == (1,) else labels, []
    pixels = images.is_floating_point() or images.dtype == torch.uint8
    if tuple(images.shape[1:]) != tuple(classifier.shape) or not pixels:
        problems.append(
            f"{source} holds {images.dtype} images of shape {tuple(images.shape[1:])}; "
            f"pass floats of shape {classifier.shape}, as the model takes them"
        )
    strange = (labels < 0) | (labels >= classifier.classes) | (labels != labels.long())
    if labels.shape != images.shape[:1] or strange.any():
        problems.append(f"{source} needs one label from 0 to {classifier.classes - 1} an image")
    if problems:
        raise SetupError(*problems)
    clean = Examples(images, labels).to(classifier.device)
    if _within(clean.images, 1e-3):
        return clean
    restored = clean.images * classifier.std + classifier.mean
    if not _within(restored, _SLACK):
        raise SetupError(
            f"{source} has pixels from {clean.images.min():.3g} to {clean.images.max():.3g}; "
            "pass pixels in 0..1, or the mean and std with which they were normalized"
        )
    return Examples(restored, clean.labels)


def _within(images: Tensor, slack: float) -> bool:
    return bool(((images >= -slack) & (images <= 1 + slack)).all())
