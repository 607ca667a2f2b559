"""Errors that name their cause, and ways to report several at once."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class SetupError(ValueError):
    """One or more problems, each stated with its cause and its remedy."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return "\n  - ".join([f"{len(self.problems)} problems:", *self.problems])


class UnsearchableError(SetupError):
    """The model is sound, but is no image classifier in which a trigger can be searched."""


class RunError(RuntimeError):
    """A run that began and could not finish."""


class Problems(list[str]):
    """Problems noted so far."""

    @contextmanager
    def catch(self) -> Iterator[None]:
        """Note a `SetupError` from the block, and carry on."""
        try:
            yield
        except SetupError as error:
            self.extend(error.problems)


@contextmanager
def gathered() -> Iterator[Problems]:
    """Collect problems during the block, and raise them together at its end."""
    problems = Problems()
    with problems.catch():
        yield problems
    if problems:
        raise SetupError(*dict.fromkeys(problems))


def suggest(name: str, known: Iterable[str]) -> str:
    """Return the remedy for an unknown name: the closest known one, or all of them."""
    names = list(known)
    if close := difflib.get_close_matches(name.lower(), names, n=1):
        return f"did you mean '{close[0]}'?"
    return f"choose from {', '.join(names)}" if names else "there are none to set"
