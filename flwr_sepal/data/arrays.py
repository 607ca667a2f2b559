"""Read images and labels from an .npz file, in any of the layouts that people save."""

import math
import zipfile
import zlib
from dataclasses import dataclass, replace
from io import BytesIO
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from flwr_sepal.data.description import some
from flwr_sepal.data.pairing import find_pairs
from flwr_sepal.data.splits import MOST_CLASSES, MOST_VALUES, Split, check_size
from flwr_sepal.errors import SetupError

MOST_LABEL_BYTES = 1 << 30

_LONGEST_HEADER = 1 << 14
_BATCH = 1 << 22  # values converted at once, so that no second copy of the floats is made
_DAMAGE = (OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class _Stored:
    """An array in an archive, of which only the header has been read."""

    archive: zipfile.ZipFile
    key: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @classmethod
    def at(cls, archive: zipfile.ZipFile, key: str) -> Self:
        with archive.open(f"{key}.npy") as member:
            start = BytesIO(member.read(_LONGEST_HEADER))
        old = npy.read_magic(start) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(start)
        return cls(archive, key, shape, dtype)

    def check_bytes(self, limit: int, remedy: str) -> None:
        if (size := math.prod(self.shape) * self.dtype.itemsize) > limit:
            raise SetupError(
                f"{self.key} would take {size / 2**30:.1f} GiB as {self.dtype}, over the limit of "
                f"{limit >> 30}; {remedy}"
            )

    def read(self) -> NDArray[Any]:
        with self.archive.open(f"{self.key}.npy") as member:
            return npy.read_array(member, allow_pickle=False)


def read_npz(path: Path) -> dict[str, Split]:
    """Return the splits "train" and "test", as far as the file has them."""
    try:
        with zipfile.ZipFile(path) as archive:
            keys = [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
            stored = {key: _Stored.at(archive, key) for key in keys if "/._" not in f"/{key}"}
            pairs = find_pairs(str(path), {key: each.shape for key, each in stored.items()})
            for x, y in pairs.values():
                _check_headers(stored[x], stored[y])
            splits = {
                split: as_split(stored[x].read(), stored[y].read(), x, y)
                for split, (x, y) in pairs.items()
            }
    except SetupError:
        raise
    except _DAMAGE as error:
        raise SetupError(f"{path} is not an .npz of plain arrays: {error}") from error
    unread = [key for key in stored if not any(key in pair for pair in pairs.values())]
    notes = (f"arrays that were not read: {some(unread)}",) if unread else ()
    return _on_one_scale({split: replace(each, notes=notes) for split, each in splits.items()})


def as_split(images: NDArray[Any], labels: NDArray[Any], x: str = "x", y: str = "y") -> Split:
    """`x` and `y` name the arrays in messages."""
    order = _nchw(x, images.shape)
    _check_label_shape(y, labels.shape, len(images))
    images = (images[:, None] if images.ndim == 3 else images).transpose(order)
    return Split.of(_as_bytes(x, images), _as_labels(y, labels, len(images)), f"{x} and {y}")


def _check_headers(images: _Stored, labels: _Stored) -> None:
    _nchw(images.key, images.shape)
    images.check_bytes(MOST_VALUES, "save the pixels as uint8")
    _check_label_shape(labels.key, labels.shape, images.shape[0])
    labels.check_bytes(MOST_LABEL_BYTES, "save one whole number for each image")


def _nchw(key: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Check the shape of some images, and return the order of its axes that gives NCHW."""
    shape = (shape[0], 1, *shape[1:]) if len(shape) == 3 else shape
    if len(shape) != 4 or not {shape[1], shape[3]} & {1, 3}:
        raise SetupError(
            f"{key} is shaped {list(shape)}; it must be (images, height, width), "
            "with or without an axis of 1 or 3 channels first or last"
        )
    order = (0, 1, 2, 3) if shape[1] in (1, 3) else (0, 3, 1, 2)
    check_size(key, shape[0], [shape[axis] for axis in order[1:]])
    return order


def _as_bytes(key: str, images: NDArray[Any]) -> NDArray[np.uint8]:
    if images.dtype.kind not in "buif":
        raise SetupError(f"{key} holds {images.dtype}, not numbers")
    if images.dtype == np.uint8:
        return np.array(images, order="C")  # a copy, whose strides do not depend on the file
    step = max(1, _BATCH // images[0].size)
    batches = [slice(start, start + step) for start in range(0, len(images), step)]
    low, high = float(images.min()), float(images.max())
    fractions = high < 1.001  # resizing overshoots a little
    if not -0.001 < low <= high < 255.5 or (
        not fractions and high <= 32 and any((images[rows] % 1).any() for rows in batches)
    ):
        raise SetupError(
            f"{key} runs from {low:g} to {high:g}; "
            "save pixels in 0..1 or 0..255, without normalization"
        )
    converted = np.empty(images.shape, np.uint8)
    for rows in batches:
        converted[rows] = np.rint(images[rows].astype(np.float32) * (255 if fractions else 1))
    return converted


def _on_one_scale(splits: dict[str, Split]) -> dict[str, Split]:
    """Stretch bytes that are only 0 and 1, as any other type is, if every split's are."""
    peaks = {split: int(each.images.max()) for split, each in splits.items()}
    if 1 not in peaks.values():
        return splits
    if max(peaks.values()) > 1:
        raise SetupError(
            "the training pixels reach {train} but the test pixels {test}; "
            "save both in 0..255".format_map(peaks)
        )
    note = "the pixels reach 1, so 1 is read as white"
    return {
        split: replace(each, images=each.images * np.uint8(255), notes=(note, *each.notes))
        for split, each in splits.items()
    }


def _check_label_shape(key: str, shape: tuple[int, ...], count: int) -> None:
    table = len(shape) == 2 and shape[0] == count and 0 < shape[1] <= MOST_CLASSES
    if not table and shape not in ((count,), (1, count)):
        raise _not_one_each(key, shape, count)


def _not_one_each(key: str, shape: tuple[int, ...], count: int) -> SetupError:
    return SetupError(f"{key} is {shape}, not one label for each of {count} images")


def _as_labels(key: str, labels: NDArray[Any], count: int) -> NDArray[Any]:
    table = labels.ndim == 2 and labels.shape[1] > 1 and len(labels) == count
    if table and labels.dtype.kind in "buif":
        ones = labels == 1
        if (ones.sum(1) == 1).all() and np.count_nonzero(labels) == count:  # one-hot
            labels = ones.argmax(1)
    if labels.size != count:
        raise _not_one_each(key, labels.shape, count)
    kind = labels.dtype.kind
    if kind not in "buifSU" or (
        kind == "f" and not (np.isfinite(labels).all() and (labels % 1 == 0).all())
    ):
        raise SetupError(f"{key} holds labels that are not whole numbers or names")
    return labels.ravel()
