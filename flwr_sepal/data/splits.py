"""Labelled images as they come out of a file, and the limits that every source is held to."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from flwr_sepal.data.description import describe
from flwr_sepal.errors import SetupError
from flwr_sepal.nn.images import Examples

SMALLEST_SIDE, LARGEST_SIDE = 4, 256
MOST_CLASSES = 1000
MOST_IMAGES = 10_000_000
MOST_VALUES = 4 << 30
"""Images times channels times pixels, in one split. Each takes a byte."""

_WHOLE_NUMBER = re.compile(r"-?[0-9]+")


def class_name(label: object) -> str:
    """Spell a label one way, whichever system saved it: 7, 7.0 and "007" are the same class."""
    text = label.decode(errors="replace") if isinstance(label, bytes) else label
    if not isinstance(text, str):
        return str(int(text))  # type: ignore[call-overload]
    text = unicodedata.normalize("NFC", text.encode(errors="replace").decode()).strip()
    return str(int(text)) if _WHOLE_NUMBER.fullmatch(text) else text


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    """Sort class names: by value if all are numbers, and otherwise as text."""
    names = set(names)
    return tuple(sorted(names, key=int if all(map(_WHOLE_NUMBER.fullmatch, names)) else str))


def check_size(source: str, count: int, shape: Sequence[int], remedy: str = "resize them") -> None:
    if not count:
        raise SetupError(f"{source} holds no images")
    if not all(SMALLEST_SIDE <= side <= LARGEST_SIDE for side in shape[1:]):
        raise SetupError(
            f"{source} holds images of {shape[1]}x{shape[2]}, and sides must have "
            f"{SMALLEST_SIDE} to {LARGEST_SIDE} pixels; {remedy}"
        )
    if (size := count * math.prod(shape)) > MOST_VALUES:
        raise SetupError(
            f"{source} would take {size / 2**30:.1f} GiB, over the limit of "
            f"{MOST_VALUES >> 30}; use fewer images, or {remedy}"
        )
    if count > MOST_IMAGES:
        raise SetupError(f"{source} holds {count:,} images, over the limit of {MOST_IMAGES:,}")


@dataclass(frozen=True)
class Split:
    """NCHW bytes, and for each image the position of its class among `names`.

    A class may have no images. `origin` and `notes` tell the user what was read, and how.
    """

    images: NDArray[np.uint8]
    codes: NDArray[np.intp]
    names: list[str]
    origin: str
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, images: NDArray[np.uint8], labels: NDArray[Any], origin: str) -> Self:
        distinct, codes = np.unique(labels, return_inverse=True)
        if len(distinct) > MOST_CLASSES:
            raise SetupError(
                f"{origin} have {len(distinct):,} classes; 2 to {MOST_CLASSES} are supported"
            )
        return cls(images, codes, [class_name(label) for label in distinct.tolist()], origin)

    @property
    def present(self) -> list[str]:
        """The classes that have images."""
        return [self.names[code] for code in np.unique(self.codes)]

    def describe(self, names: Sequence[str] = ()) -> str:
        """Say what was read and what was not. Classes are numbered as in `names`, if given."""
        names = names or in_order(self.names)
        return describe({self.origin: self.numbered(names, self.origin)}, names, self.notes)

    def numbered(self, names: Sequence[str], owner: str) -> Examples:
        """Number the classes as in `names`, which are those of `owner`."""
        numbers = {name: number for number, name in enumerate(names)}
        if strangers := [name for name in self.present if name not in numbers]:
            raise SetupError(
                f"the classes {strangers[:5]} are not among those of {owner}, "
                f"{list(names[:20])}; rename or remove them"
            )
        labels = np.array([numbers.get(name, -1) for name in self.names], np.int64)[self.codes]
        return Examples(torch.from_numpy(self.images), torch.from_numpy(labels))
