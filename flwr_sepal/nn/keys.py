"""Tell which entry of a model's state each given tensor is, whatever wrapped or saved it.

Wrappers add parts to dotted names, and savers drop some: `_module.fc.weight`, and PEFT's
`lora_A.weight` for `lora_A.default.weight`. No such part is listed here. Two entries match if they
have the same shape, and the parts of one name all occur, in order, in the other.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import takewhile

from torch import Tensor, nn

from flwr_sepal.errors import SetupError

Parts = tuple[str, ...]

_MOST_PROBLEMS = 3


def match_keys(given: Mapping[str, Tensor], model: nn.Module) -> dict[str, str]:
    """Map each given name to the model's name for that tensor, or raise a `SetupError`.

    `given` may be any part of the state. Where a name could mean several entries, such as a head
    and the frozen copy that PEFT keeps of it, it means the one that requires a gradient.
    """
    matcher = Matcher(model)
    tries = [matcher.match(given, prefix) for prefix in prefixes_of(_shared_start(given))]
    names, problems = max(tries, key=lambda each: len(each[0]))
    if problems:
        raise SetupError(*problems)
    return names


def prefixes_of(parts: Parts) -> list[str]:
    """Return "", "a." and "a.b." for the parts a and b."""
    return ["".join(f"{part}." for part in parts[:count]) for count in range(len(parts) + 1)]


class Matcher:
    """A model's names and shapes, ready for many attempts."""

    def __init__(self, model: nn.Module) -> None:
        state = model.state_dict(keep_vars=True)
        self._state = {key: each for key, each in state.items() if isinstance(each, Tensor)}
        self._start = _shared_start(self._state)
        self._parts = {key: _split(key) for key in self._state}
        self._words = {part for parts in self._parts.values() for part in parts}
        self._holders: dict[str, set[str]] = defaultdict(set)
        for key, parts in self._parts.items():
            for part in parts:
                self._holders[part].add(key)

    def match(self, given: Mapping[str, Tensor], prefix: str) -> tuple[dict[str, str], list[str]]:
        """Match names that all begin with `prefix`, which is ignored. Return those that have one
        match, and the first problems with the others."""
        options = {name: self._options(name.removeprefix(prefix), bool(prefix)) for name in given}
        fitting = {
            name: {key: added for key, added in found.items() if self._fits(given[name], key)}
            for name, found in options.items()
        }
        # A wrapper adds the same parts to many names, and chance to few.
        support = Counter(added for found in fitting.values() for added in set(found.values()))
        owners: dict[str, str] = {}
        problems = []
        for name, found in fitting.items():
            ranks = {
                key: (support[added], self._state[key].requires_grad)
                for key, added in found.items()
            }
            top = max(ranks.values(), default=None)
            best = [key for key, rank in ranks.items() if rank == top]
            if len({id(self._state[key]) for key in best}) > 1:
                problems.append(f"{name!r} could be the model's {best[0]!r} or {best[1]!r}")
            elif best and owners.setdefault(best[0], name) != name:
                problems.append(f"{owners[best[0]]!r} and {name!r} are both its {best[0]!r}")
            elif not best and len(options[name]) == 1:
                (key,) = options[name]
                shapes = list(given[name].shape), list(self._state[key].shape)
                problems.append(f"{name!r} has shape {shapes[0]}, and {shapes[1]} in the model")
            elif not best:
                problems.append(f"the model has no {name!r} of shape {list(given[name].shape)}")
        return {name: key for key, name in owners.items()}, problems[:_MOST_PROBLEMS]

    def _fits(self, tensor: Tensor, key: str) -> bool:
        own = self._state[key]
        return nn.parameter.is_lazy(own) or own.shape == tensor.shape

    def _options(self, name: str, shortened: bool) -> dict[str, Parts]:
        """Return the entries that a name could mean, each with the parts that it adds."""
        parts = _split(name)
        known = tuple(part for part in parts if part in self._words or part.isdigit())
        holders = set.intersection(*(self._holders[part] for part in known)) if known else set()
        added = {key: _added(known, self._parts[key]) for key in sorted(holders)}
        found = {key: extra for key, extra in added.items() if extra is not None}
        starts = [self._start[:count] for count in range(len(self._start) + 1)]
        for start in starts:
            if same := {key: start for key in found if self._parts[key] == start + known}:
                # `head.weight` is not the `weight` of `fc`, however well it fits.
                lost = len(known) == 1 and start and (shortened or known != parts)
                return {} if lost or parts[-1] != known[-1] else same
        if known != parts or (shortened and len(known) == 1):
            return {}
        return {
            key: extra
            for key, extra in found.items()
            if not shortened
            or any(self._parts[key][: len(s) + 1] == (*s, known[0]) for s in starts)
        }


def _split(name: str) -> Parts:
    """The two kinds of `weight_norm` name the same tensors differently."""
    name = re.sub(r"parametrizations\.(\w+)\.original([01])$", _older_weight_norm, name)
    return tuple(name.split("."))


def _older_weight_norm(found: re.Match[str]) -> str:
    return f"{found[1]}_{'gv'[int(found[2])]}"


def _shared_start(names: Iterable[str]) -> Parts:
    levels = zip(*(name.split(".")[:-1] for name in names), strict=False)
    return tuple(parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, levels))


def _added(short: Parts, long: Parts) -> Parts | None:
    """Return the parts that turn one name into the other, or None if adding cannot."""
    waiting, added = list(short), []
    for part in reversed(long):
        if waiting and waiting[-1] == part:
            waiting.pop()
        else:
            added.append(part)
    return None if waiting else tuple(reversed(added))
