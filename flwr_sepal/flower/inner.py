"""What Sepal must know of the strategy that it wraps, in either of Flower's APIs."""

import gc
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from flwr.server.strategy import Bulyan as OlderBulyan
from flwr.server.strategy import Krum as OlderKrum
from flwr.server.strategy import Strategy as OlderStrategy
from flwr.serverapp.strategy import Bulyan, Strategy

from flwr_sepal.defense import Defense
from flwr_sepal.defense.contributions import Terms
from flwr_sepal.errors import SetupError

PURIFY_INSTEAD = "pass defense=FLSAD() with clean_data, which needs only the aggregate"

_PRIVATE = ("DifferentialPrivacy", "DPFedAvg")
_FLAGS = {
    "DifferentialPrivacyClientSideAdaptive": "norm_bit",
    "DPFedAvgAdaptive": "dpfedavg_norm_bit",
}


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


def is_built_in(strategy: object, method: str) -> bool:
    """Tell whether a method is Flower's or Sepal's in every layer, so that its rule is known."""
    modules = (getattr(each, method).__module__ for each in layers(strategy))
    return all(module.startswith(("flwr.", "flwr_sepal.")) for module in modules)


def terms_of(strategy: object) -> Terms:
    loss = setting(strategy, "train_loss_key", None)  # QFedAvg's
    flags = (
        flag for each in layers(strategy) for kind, flag in _FLAGS.items() if _is(each, (kind,))
    )
    return Terms(
        count=setting(strategy, "weighted_by_key", "num-examples"),
        positive=(*setting(strategy, "required_metrics", ()), *([loss] if loss else [])),
        flags=tuple(flags),
        private=any(_is(each, _PRIVATE) for each in layers(strategy)),
    )


def pairing_problems(strategy: object, defense: Defense) -> Iterator[str]:
    """Name each reason why this defense cannot go around this strategy."""
    for each in layers(strategy):
        name = type(each).__name__
        if _is(each, ("FedXgb",)):
            yield f"{name} aggregates trees, and Sepal defends PyTorch weights; leave it unwrapped"
        if _is(each, ("FedAvgAndroid",)):
            yield f"{name} exchanges raw bytes, and Sepal reads NumPy arrays; leave it unwrapped"
        if _is(each, _PRIVATE) and defense.needs_updates:
            yield (
                f"{type(defense).__name__} decides on single updates, which would weaken the "
                f"privacy guarantee of {name}; {PURIFY_INSTEAD}"
            )


def refuse_outer_privacy(defended: object) -> None:
    """Refuse a privacy wrapper around `defended`, before anything is sent.

    A server-side wrapper leaves no trace in the calls that it passes on, so the only sign of it is
    that it holds `defended`.
    """
    kinds = _private_kinds(Strategy) | _private_kinds(OlderStrategy)
    for wrapper in (each for each in gc.get_objects() if type(each) in kinds):
        if any(layer is defended for layer in layers(wrapper)):
            raise SetupError(
                f"{type(wrapper).__name__} is around Defended, which would weaken its privacy "
                "guarantee; put Defended on the outside"
            )


def _private_kinds(base: type, private: bool = False) -> set[type]:
    private = private or base.__name__.startswith(_PRIVATE)
    subclasses: list[type] = base.__subclasses__()
    below = (_private_kinds(kind, private) for kind in subclasses)
    return ({base} if private else set()).union(*below)


@contextmanager
def quorum(strategy: object, replies: int, passed: int) -> Iterator[int]:
    """Fit a strategy's counts to the `passed` of `replies`, for one aggregation.

    Yields how often to pass each of them, which is 0 if the strategy would raise for too few.
    Bulyan needs 4f + 3 replies for f malicious ones, and the rejected are taken to be among those
    f. With f = 0 it is the plain mean, so that repeating every reply changes nothing.
    """
    *_, core = layers(strategy)
    changes, copies = {}, 1
    if isinstance(core, Bulyan | OlderBulyan):
        name = "num_malicious_nodes" if isinstance(core, Bulyan) else "num_malicious_clients"
        if replies < (needed := 4 * getattr(core, name) + 3):
            copies = int(isinstance(core, Bulyan))
        elif passed < needed:
            changes[name], copies = max(0, (passed - 3) // 4), math.ceil(3 / passed)
    if isinstance(core, OlderKrum) and core.num_clients_to_keep > passed:
        changes["num_clients_to_keep"] = passed  # it would keep fewer, by a negative index
    before = {name: getattr(core, name) for name in changes}
    vars(core).update(changes)
    try:
        yield copies
    finally:
        vars(core).update(before)
