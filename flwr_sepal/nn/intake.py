"""Check the model and clean images that a caller hands over, and name each problem."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from flwr_sepal.errors import SetupError
from flwr_sepal.nn.classifier import Classifier, Statistic, channelwise
from flwr_sepal.nn.images import Examples, Shape
from flwr_sepal.nn.outputs import Output
from flwr_sepal.nn.runtime import default_device, with_gradients

_SLACK = 0.1  # resizing and rounded constants leave pixels a little outside 0..1


@with_gradients()
def as_classifier(
    model: nn.Module, shape: Shape, mean: Statistic, std: Statistic, output: Output | None = None
) -> Classifier:
    problems = list(_model_problems(model, shape, mean, std))
    if output is not None and not callable(output):
        problems.append(f"output={output!r} must be a function, such as lambda outputs: outputs[0]")
    if problems:
        raise SetupError(*problems)
    channels, height, width = shape
    return Classifier(model, (channels, height, width), mean, std, output).to(default_device())


def _model_problems(model: object, shape: Shape, mean: Statistic, std: Statistic) -> Iterator[str]:
    if not isinstance(model, nn.Module):
        yield "model must be an instance of torch.nn.Module; pass Net() rather than Net"
    sides = list(shape) if isinstance(shape, Sequence) else []
    if len(sides) != 3 or not all(isinstance(side, int) and side > 0 for side in sides):
        yield (
            f"input_shape={shape!r} must be (channels, height, width), such as (1, 28, 28); "
            "leave it out if the model takes no images"
        )
    elif not {len(channelwise(mean)), len(channelwise(std))} <= {1, sides[0]}:
        yield f"mean and std must each be one number, or one for each of the {sides[0]} channels"
    if not ((channelwise(std) > 0).all() and channelwise(mean).isfinite().all()):
        yield f"std={std!r} must be positive, and mean={mean!r} a number"


@with_gradients()
def as_pixels(images: Tensor, labels: Tensor, classifier: Classifier, source: str) -> Examples:
    """Return examples in 0..1, from bytes, from floats in 0..1, or from normalized floats.

    Normalized images always leave 0..1, since some pixels lie under the mean. Labels may be rows
    of 0 and 1, with a column for each class; see `_one_label_each`.
    """
    images, labels = (torch.as_tensor(each).detach() for each in (images, labels))
    images, labels = (each.clone() if each.is_inference() else each for each in (images, labels))
    labels, problems = labels[:, 0] if labels.shape[1:] == (1,) else labels, []
    pixels = images.is_floating_point() or images.dtype == torch.uint8
    if tuple(images.shape[1:]) != tuple(classifier.shape) or not pixels:
        problems.append(
            f"{source} holds {images.dtype} images of shape {tuple(images.shape[1:])}; "
            f"pass floats of shape {classifier.shape}, as the model takes them"
        )
    marks = labels.shape[1:] == (classifier.classes,)
    largest = 1 if marks else classifier.classes - 1
    strange = (labels.long() < 0) | (labels.long() > largest) | (labels != labels.long())
    if labels.shape[: 1 if marks else None] != images.shape[:1] or strange.any():
        problems.append(
            f"{source} needs one label from 0 to {classifier.classes - 1} an image, "
            "or a row of 0 and 1 with a column for each class"
        )
    if problems:
        raise SetupError(*problems)
    clean = Examples(images, labels).to(classifier.device)
    if not _within(clean.images, 1e-3):
        restored = clean.images * classifier.std + classifier.mean
        if not _within(restored, _SLACK):
            raise SetupError(
                f"{source} has pixels from {clean.images.min():.3g} to {clean.images.max():.3g}; "
                "pass pixels in 0..1, or the mean and std with which they were normalized"
            )
        clean = Examples(restored, clean.labels)
    return _one_label_each(clean, classifier, source) if marks else clean


def _one_label_each(marked: Examples, classifier: Classifier, source: str) -> Examples:
    """Keep, of each image's labels, the one that the model ranks highest, and drop images with
    none. Such labels also show that the model is a multi-label one, which its logits cannot."""
    counts = marked.labels.sum(1)
    if not counts.any():
        raise SetupError(f"{source} marks no class in any image; give some images of each")
    classifier.multi_label |= bool((counts != 1).any())
    marked = marked[counts > 0]
    scores = (
        classifier.logits(marked.images).nan_to_num().masked_fill(marked.labels == 0, -torch.inf)
    )
    return Examples(marked.images, scores.argmax(1))


def _within(images: Tensor, slack: float) -> bool:
    return bool(((images >= -slack) & (images <= 1 + slack)).all())
