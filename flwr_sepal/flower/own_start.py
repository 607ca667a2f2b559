"""Run a strategy's own `start`, with its calls to itself going through the wrapper."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from flwr.serverapp.strategy import Strategy

_STAGES = ("configure_train", "aggregate_train", "configure_evaluate", "aggregate_evaluate")


@contextmanager
def rerouted(strategy: Strategy, wrapper: Strategy) -> Iterator[None]:
    """Shadow the strategy's methods with the wrapper's, except while the wrapper calls them.

    The strategy stays `self` in its own code, so its attributes and `super()` work as ever.
    """
    names = (*_STAGES, "summary")
    own = {name: vars(strategy)[name] for name in names if name in vars(strategy)}

    def install(methods: Mapping[str, Any]) -> None:
        for name in names:
            vars(strategy).pop(name, None)
        vars(strategy).update(methods)

    def detour(name: str) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            install(own)
            try:
                return getattr(wrapper, name)(*arguments, **options)
            finally:
                install(detours)

        return call

    detours = {name: detour(name) for name in names}
    install(detours)
    try:
        yield
    finally:
        install(own)
