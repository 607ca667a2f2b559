"""Check what `Defended` is given before round 1, and name every problem with its remedy."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypedDict

import torch
from torch import Tensor, nn

from flwr_sepal.classifier import Classifier, Statistic, channelwise
from flwr_sepal.defense import Defense, Workbench
from flwr_sepal.defenses.sepal import Sepal
from flwr_sepal.errors import SetupError, gathered
from flwr_sepal.flower.inner import pairing_problems, terms_of
from flwr_sepal.guard import Guard
from flwr_sepal.images import Examples, Shape
from flwr_sepal.runtime import default_device
from flwr_sepal.weights import Weights

PATIENCE = 3600.0
"""Seconds to wait for enough nodes, unless told otherwise."""


class GuardOptions(TypedDict, total=False):
    """The optional arguments of `make_guard`."""

    defense: Defense | None
    clean_data: tuple[Tensor, Tensor] | None
    mean: Statistic
    std: Statistic
    claim_limit: float
    secret: str | None


def make_guard(
    strategy: object,
    model: nn.Module,
    input_shape: Shape,
    known_problems: Sequence[str] = (),
    *,
    defense: Defense | None = None,
    clean_data: tuple[Tensor, Tensor] | None = None,
    mean: Statistic = 0.0,
    std: Statistic = 1.0,
    claim_limit: float = 3.0,
    secret: str | None = None,
) -> Guard:
    defense = Sepal() if defense is None else defense
    with gathered() as problems:
        problems += known_problems
        if not isinstance(defense, Defense):
            problems.append(f"defense={defense!r} is no defense; pass one such as SuDA()")
            defense = Defense()
        problems += pairing_problems(strategy, defense)
        if not claim_limit >= 1:
            problems.append(f"claim_limit={claim_limit} would cut every claim; pass 1 or more")
        if unusable := list(_model_problems(model, input_shape, mean, std)):
            raise SetupError(*unusable)
        channels, height, width = input_shape
        classifier = Classifier(model, (channels, height, width), mean, std).to(default_device())
        bench = Workbench(classifier, clean_data and _as_pixels(*clean_data, classifier))
        return Guard(defense, bench, terms_of(strategy), claim_limit, secret)


def _model_problems(model: object, shape: Shape, mean: Statistic, std: Statistic) -> Iterator[str]:
    if not isinstance(model, nn.Module):
        yield "model must be an instance of torch.nn.Module; pass Net() rather than Net"
    sides = list(shape) if isinstance(shape, Sequence) else []
    if len(sides) != 3 or not all(isinstance(side, int) and side > 0 for side in sides):
        yield f"input_shape={shape!r} must be (channels, height, width), such as (1, 28, 28)"
    elif not {len(channelwise(mean)), len(channelwise(std))} <= {1, sides[0]}:
        yield f"mean and std must each be one number, or one for each of the {sides[0]} channels"
    if not (channelwise(std) > 0).all():
        yield f"std={std!r} must be positive"


def _as_pixels(images: Tensor, labels: Tensor, classifier: Classifier) -> Examples:
    images, labels = torch.as_tensor(images), torch.as_tensor(labels)
    problems = []
    if tuple(images.shape[1:]) != tuple(classifier.shape) or not images.is_floating_point():
        problems.append(
            f"clean_data holds {images.dtype} images of shape {tuple(images.shape[1:])}; "
            f"pass floats of shape {classifier.shape}, as the model takes them"
        )
    if labels.shape != images.shape[:1] or ((labels < 0) | (labels >= classifier.classes)).any():
        problems.append(f"clean_data needs one label from 0 to {classifier.classes - 1} an image")
    if problems:
        raise SetupError(*problems)
    clean = Examples(images, labels).to(classifier.device)
    return Examples(clean.images * classifier.std + classifier.mean, clean.labels)


def array_names(sent: Weights, bench: Workbench) -> dict[str, str]:
    """Map the name of each global array to the model's name for it.

    Arrays that were made from a list are numbered, in the order of the model's state dict.
    """
    state: Mapping[str, Tensor] = bench.classifier.model.state_dict()
    numbered = list(sent) == [str(index) for index in range(len(state))]
    names = dict(zip(sent, state if numbered else sent, strict=True))
    odd = sorted(state.keys() ^ names.values())
    problems = [f"{key!r} is in only one of the global arrays and the model" for key in odd[:3]]
    problems += [
        f"{key!r} has shape {list(sent[name].shape)} in the global arrays, "
        f"and {list(state[key].shape)} in the model"
        for name, key in names.items()
        if key in state and sent[name].shape != state[key].shape
    ][:3]
    if problems:
        remedy = "; exchange the whole state_dict() of the model that Defended was given"
        raise SetupError(*(problem + remedy for problem in problems))
    return names


def too_few_nodes(connected: int, patience: float) -> SetupError:
    return SetupError(
        f"the strategy has waited {patience:g} s for more than the {connected} connected nodes; "
        "start more, lower its minimum numbers of nodes, or raise Defended's node_timeout"
    )
