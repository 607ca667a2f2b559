"""Read images and labels from an .npz file, in any of the layouts that people save."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from flwr_sepal.data.splits import Split, check_size
from flwr_sepal.errors import SetupError

_PAIRS = {
    "train": [
        ("x_train", "y_train"),
        ("train_images", "train_labels"),
        ("x", "y"),
        ("images", "labels"),
    ],
    "test": [("x_test", "y_test"), ("test_images", "test_labels")],
}


def read_npz(path: Path) -> dict[str, Split]:
    """Return the splits "train" and "test", as far as the file has them."""
    try:
        with np.lib.npyio.NpzFile(path, allow_pickle=False) as file:  # type: ignore[arg-type]
            keys, splits = {key.lower(): key for key in file.files}, {}
            for split, pairs in _PAIRS.items():
                for x, y in [pair for pair in pairs if pair[0] in keys][:1]:
                    if y not in keys:
                        raise SetupError(f"{path} must hold {y} too, but holds {', '.join(keys)}")
                    _nchw(keys[x], _declared_shape(file.zip, keys[x]))  # before it is unpacked
                    splits[split] = as_split(file[keys[x]], file[keys[y]], keys[x], keys[y])
    except SetupError:
        raise
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise SetupError(f"{path} is not an .npz of plain arrays: {error}") from error
    if not splits:
        raise SetupError(
            f"{path} must hold x_train, y_train, x_test and y_test, or x and y, "
            f"but holds {', '.join(keys) or 'nothing'}"
        )
    return splits


def _declared_shape(archive: Any, key: str) -> tuple[int, ...]:
    with archive.open(f"{key}.npy") as member:
        old = npy.read_magic(member) == (1, 0)
        return (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(member)[0]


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


def as_split(images: NDArray[Any], labels: NDArray[Any], x: str = "x", y: str = "y") -> Split:
    """`x` and `y` name the arrays in messages."""
    order = _nchw(x, images.shape)
    images = (images[:, None] if images.ndim == 3 else images).transpose(order)
    return Split.of(_as_bytes(x, images), _as_labels(y, labels, len(images)))


def _as_bytes(key: str, images: NDArray[Any]) -> NDArray[np.uint8]:
    if images.dtype.kind not in "buif":
        raise SetupError(f"{key} holds {images.dtype}, not numbers")
    if images.dtype != np.uint8:
        low, high = float(images.min()), float(images.max())
        fractions = high < 1.001  # resizing overshoots a little
        if not (
            -0.001 < low <= high < 255.5 and (fractions or high > 32 or not (images % 1).any())
        ):
            raise SetupError(
                f"{key} runs from {low:g} to {high:g}; "
                "save pixels in 0..1 or 0..255, without normalization"
            )
        images = np.rint(images.astype(np.float32) * (255 if fractions else 1))
    return np.array(images, dtype=np.uint8, order="C")


def _as_labels(key: str, labels: NDArray[Any], count: int) -> NDArray[Any]:
    table = labels.ndim == 2 and labels.shape[1] > 1 and labels.dtype.kind in "buif"
    if table and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():  # one-hot
        labels = labels.argmax(1)
    if labels.shape not in ((count,), (count, 1), (1, count)):
        raise SetupError(f"{key} is {labels.shape}, not one label for each of {count} images")
    kind = labels.dtype.kind
    if kind not in "buifSU" or (kind == "f" and not (labels % 1 == 0).all()):
        raise SetupError(f"{key} holds labels that are not whole numbers or names")
    return labels.ravel()
