"""Check what `Defended` is given before round 1, and name every problem with its remedy."""

from collections.abc import Sequence
from contextlib import suppress
from typing import TypedDict, cast

import torch
from torch import Tensor, nn

from flwr_sepal.defense import Defense, Workbench
from flwr_sepal.defense.blind import BlindWorkbench
from flwr_sepal.errors import SetupError, UnsearchableError, gathered
from flwr_sepal.flower.fitting import FittingGuard, without_search
from flwr_sepal.flower.inner import pairing_problems, terms_of
from flwr_sepal.methods.sepal.defense import Sepal
from flwr_sepal.nn.classifier import Statistic
from flwr_sepal.nn.copying import copy_model
from flwr_sepal.nn.images import Shape
from flwr_sepal.nn.intake import as_classifier, as_pixels
from flwr_sepal.nn.outputs import Output

PATIENCE = 3600.0
"""Seconds to wait for enough nodes, unless told otherwise."""


class GuardOptions(TypedDict, total=False):
    """The optional arguments of `make_guard`."""

    defense: Defense | None
    clean_data: tuple[Tensor, Tensor] | None
    mean: Statistic
    std: Statistic
    output: Output | None
    claim_limit: float
    secret: str | None


def make_guard(
    strategy: object,
    model: nn.Module | None,
    input_shape: Sequence[int] | None,
    known_problems: Sequence[str] = (),
    *,
    defense: Defense | None = None,
    clean_data: tuple[Tensor, Tensor] | None = None,
    mean: Statistic = 0.0,
    std: Statistic = 1.0,
    output: Output | None = None,
    claim_limit: float = 3.0,
    secret: str | None = None,
) -> FittingGuard:
    chosen, terms = defense is not None, terms_of(strategy)
    defense = Sepal() if defense is None else defense
    bench: Workbench | None = None
    with gathered() as problems:
        problems += known_problems
        if not isinstance(defense, Defense):
            problems.append(f"defense={defense!r} is no defense; pass one such as SuDA()")
            defense = Defense()
        if not claim_limit >= 1:
            problems.append(f"claim_limit={claim_limit} would cut every claim; pass 1 or more")
        with problems.catch():
            try:
                bench = _workbench(model, input_shape, mean, std, output, clean_data)
                if not chosen:
                    bench.classifier.require_gradients()
            except UnsearchableError as error:
                bench = BlindWorkbench(str(error))
                defense = defense if chosen else without_search(terms)
        problems += pairing_problems(strategy, defense)
        if bench:
            guard = FittingGuard(model, chosen, defense, bench, terms, claim_limit, secret)
    return guard


def _workbench(
    model: nn.Module | None,
    shape: Sequence[int] | None,
    mean: Statistic,
    std: Statistic,
    output: Output | None,
    clean_data: tuple[Tensor, Tensor] | None,
) -> Workbench:
    """Raise `UnsearchableError` for another kind of model, and `SetupError` for a mistake."""
    if shape is None and (model is None or isinstance(model, nn.Module)):
        missing = "input_shape=" if model is not None else "model= and input_shape="
        raise UnsearchableError(f"a search needs an image classifier, given as {missing}")
    if model is None:
        raise SetupError("input_shape= needs model=; pass both, or neither for screening alone")
    if _takes_no_images(model, shape):
        raise UnsearchableError(f"input_shape={shape} is no image's (channels, height, width)")
    try:
        classifier = as_classifier(model, cast(Shape, shape), mean, std, output)
    except UnsearchableError as error:
        raise error if output is None else SetupError(*error.problems) from None
    return Workbench(classifier, clean_data and as_pixels(*clean_data, classifier, "clean_data"))


def _takes_no_images(model: nn.Module, shape: Sequence[int] | None) -> bool:
    """Tell tables, series and volumes from a mistyped shape, on which the model fails."""
    if not isinstance(shape, Sequence) or len(shape) == 3:
        return False
    with suppress(Exception), torch.no_grad():
        copy_model(model).cpu().float().eval()(torch.zeros(2, *shape))
        return True
    return False


def too_few_nodes(connected: int, patience: float) -> SetupError:
    return SetupError(
        f"the strategy has waited {patience:g} s for more than the {connected} connected nodes; "
        "start more, lower its minimum numbers of nodes, or raise Defended's node_timeout"
    )
