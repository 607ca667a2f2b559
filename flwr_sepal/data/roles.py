"""What a folder's or an array's name says of the split that it holds.

Structure decides whether something is a split. Only its name can say which one.
"""

import re
from collections.abc import Iterable
from typing import Literal

from flwr_sepal.errors import SetupError

Role = Literal["train", "test", "validation", "unlabelled"]
HELD_OUT: tuple[Role, ...] = ("test", "validation")
PLAIN = ("train", "training", "test", "testing", "val", "valid", "validation")
"""The usual names, in the order of preference. Each comes before any other name."""

_STEMS: dict[Role, str] = {
    "train": "train(ing)?",
    "test": "test(ing)?|t10k",
    "validation": "val(id(ation|ate)?)?|eval(uation)?|dev|h[eo]ld(out)?",
    "unlabelled": "pred(ict(ions?)?)?|unlabell?ed|inference",
}
_WORD = "[xy]?({})(sets?|data(set)?|images|imgs|labels|[xy])?"


def words(name: str) -> list[str]:
    """Split "seg_train2" or "segTrain" into "seg" and "train"."""
    return re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())


def role_of(name: str) -> Role | None:
    """Return the one role that a name mentions, if there is just one."""
    mentioned = [
        role
        for role, stem in _STEMS.items()
        if any(re.fullmatch(_WORD.format(stem), word) for word in words(name))
    ]
    return mentioned[0] if len(mentioned) == 1 else None


def preferred(names: Iterable[str], usual: tuple[str, ...], job: str) -> str | None:
    """Choose among `names`: by their place in `usual`, then a test before a validation split."""
    ranks = {
        name: (
            usual.index(name.lower()) if name.lower() in usual else len(usual),
            role_of(name) == "validation",
        )
        for name in names
    }
    best = [name for name, rank in ranks.items() if rank == min(ranks.values())]
    if len(best) > 1:
        raise SetupError(f"each of {best[:5]} could be {job}; name one {usual[0]}, or merge them")
    return best[0] if best else None
