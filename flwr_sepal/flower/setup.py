"""Check what `Defended` is given before round 1, and name every problem with its remedy."""

from collections.abc import Mapping, Sequence
from typing import TypedDict

from torch import Tensor, nn

from flwr_sepal.defense import Defense, Workbench
from flwr_sepal.defense.rounds import Guard
from flwr_sepal.errors import SetupError, gathered
from flwr_sepal.flower.inner import pairing_problems, terms_of
from flwr_sepal.methods.sepal.defense import Sepal
from flwr_sepal.nn.classifier import Statistic
from flwr_sepal.nn.images import Shape
from flwr_sepal.nn.intake import as_classifier, as_pixels
from flwr_sepal.nn.weights import Weights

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
        classifier = as_classifier(model, input_shape, mean, std)
        bench = Workbench(
            classifier, clean_data and as_pixels(*clean_data, classifier, "clean_data")
        )
        return Guard(defense, bench, terms_of(strategy), claim_limit, secret)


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
