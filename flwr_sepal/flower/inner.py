"""What Sepal must know of the strategy that it wraps, in either of Flower's APIs."""

import inspect
from collections.abc import Iterator
from typing import Any

from flwr_sepal.defense import Defense
from flwr_sepal.defense.rounds import Terms
from flwr_sepal.errors import SetupError

PURIFY_INSTEAD = "pass defense=FLSAD() with clean_data, which needs only the aggregate"

_PRIVATE = ("DifferentialPrivacy", "DPFedAvg")
_SECURE = ("SecAggPlusWorkflow",)


def _is(thing: object, prefixes: tuple[str, ...]) -> bool:
    return any(kind.__name__.startswith(prefixes) for kind in type(thing).__mro__)


def layers(strategy: object) -> Iterator[Any]:
    """Yield a strategy, and then those that it wraps."""
    while strategy is not None:
        yield strategy
        strategy = getattr(strategy, "strategy", None)


def setting(strategy: object, name: str, default: Any) -> Any:
    """Read an attribute from the outermost layer that has it."""
    return next((getattr(each, name) for each in layers(strategy) if hasattr(each, name)), default)


def samples_uniformly(strategy: object, method: str) -> bool:
    """A strategy that chooses nodes in its own way may be leaving some out on purpose."""
    modules = (getattr(each, method).__module__ for each in layers(strategy))
    return all(module.startswith(("flwr.", "flwr_sepal.")) for module in modules)


def terms_of(strategy: object) -> Terms:
    loss = setting(strategy, "train_loss_key", None)  # QFedAvg's
    adaptive = any(
        _is(each, ("DifferentialPrivacyClientSideAdaptive",)) for each in layers(strategy)
    )
    return Terms(
        count=setting(strategy, "weighted_by_key", "num-examples"),
        positive=(*setting(strategy, "required_metrics", ()), *([loss] if loss else [])),
        flags=("norm_bit",) if adaptive else (),
        private=any(_is(each, _PRIVATE) for each in layers(strategy)),
    )


def pairing_problems(strategy: object, defense: Defense) -> Iterator[str]:
    """Name each reason why this defense cannot go around this strategy."""
    for each in layers(strategy):
        name = type(each).__name__
        if _is(each, ("FedXgb",)):
            yield f"{name} aggregates trees, and Sepal defends PyTorch weights; leave it unwrapped"
        if _is(each, _PRIVATE) and defense.needs_updates:
            yield (
                f"{type(defense).__name__} decides on single updates, which would weaken the "
                f"privacy guarantee of {name}; {PURIFY_INSTEAD}"
            )


def refuse_outer_privacy(secure_aggregation: bool = False) -> None:
    """Refuse to run inside a wrapper that a constructor cannot see, before anything is sent."""
    for frame in inspect.stack(0):
        caller = frame.frame.f_locals.get("self")
        if _is(caller, _PRIVATE):
            raise SetupError(
                f"{type(caller).__name__} is around Defended, which would weaken its privacy "
                "guarantee; put Defended on the outside"
            )
        if _is(caller, _SECURE) and not secure_aggregation:
            raise SetupError(
                "secure aggregation hides single updates; "
                f"pass secure_aggregation=True to Defended, and {PURIFY_INSTEAD}"
            )
