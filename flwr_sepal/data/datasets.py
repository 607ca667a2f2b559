"""Load a data set by name or from an .npz file."""

import zipfile
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from flwr_sepal.errors import SetupError, suggest
from flwr_sepal.images import Examples, Shape

SAMPLE = "fashion-mnist-sample"
_TORCHVISION = {
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "svhn": "SVHN",
}
DATASETS = (SAMPLE, *_TORCHVISION)

LARGEST_SIDE = 256
MOST_CLASSES = 1000

_KEYS = ("x_train", "y_train", "x_test", "y_test")
Arrays = list[NDArray[Any]]


@dataclass(frozen=True)
class Dataset:
    """A training and a test split, with byte pixels and labels that count from 0."""

    train: Examples
    test: Examples

    @property
    def shape(self) -> Shape:
        channels, height, width = self.train.images.shape[1:]
        return channels, height, width

    @cached_property
    def classes(self) -> int:
        return int(max(self.train.labels.max(), self.test.labels.max())) + 1


def load_dataset(name: str, data_dir: str) -> Dataset:
    """Load an .npz file or a named data set, which is downloaded unless `data_dir` holds it:
    as torchvision's files, or as NAME.npz."""
    if name in _TORCHVISION:
        root = Path(data_dir).expanduser()
        if not (root / f"{name}.npz").is_file():
            return _from_torchvision(name, root)
        name = str(root / f"{name}.npz")
    path = Path(__file__).with_name(f"{SAMPLE}.npz") if name == SAMPLE else Path(name).expanduser()
    if path.suffix.lower() != ".npz":
        raise SetupError(f"dataset={name!r} is no .npz file or name; {suggest(name, DATASETS)}")
    if not path.is_file():
        raise SetupError(f"dataset: there is no file {path.resolve()}; give its absolute path")
    return _from_npz(path, path.stat().st_mtime_ns)


@lru_cache(maxsize=1)
def _from_npz(path: Path, _modified: int) -> Dataset:
    try:
        with np.lib.npyio.NpzFile(path, allow_pickle=False) as file:  # type: ignore[arg-type]
            found = {key: file[key] for key in _KEYS if key in file}
            names = ", ".join(file.files)
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise SetupError(f"dataset: {path} is not an .npz of plain arrays: {error}") from error
    if len(found) < len(_KEYS):
        raise SetupError(f"dataset: {path} must hold {', '.join(_KEYS)}, but holds {names}")
    return _assemble(list(found.values()))


@lru_cache(maxsize=1)
def _from_torchvision(name: str, root: Path) -> Dataset:
    from torchvision import datasets  # slow to import, and only named data sets need it

    arrays: Arrays = []
    for split in ("train", "test"):
        which = {"split": split} if name == "svhn" else {"train": split == "train"}
        try:
            source = getattr(datasets, _TORCHVISION[name])(root, download=True, **which)
        except (OSError, RuntimeError) as error:
            raise SetupError(
                f"dataset: {name} is not in {root}, and its download failed "
                f"({str(error).strip().splitlines()[-1]}); put torchvision's files there, "
                "point data-dir at them, or give an .npz file"
            ) from error
        labels = source.labels if name == "svhn" else source.targets
        arrays += [np.asarray(source.data), np.asarray(labels)]
    return _assemble(arrays)


def _assemble(arrays: Arrays) -> Dataset:
    x_train, y_train, x_test, y_test = arrays
    images = [_as_images("x_train", x_train), _as_images("x_test", x_test)]
    if images[0].shape[1:] != images[1].shape[1:]:
        raise SetupError(f"dataset: x_train is {x_train.shape} but x_test is {x_test.shape}")
    labels = [
        _as_labels("y_train", y_train, len(x_train)),
        _as_labels("y_test", y_test, len(x_test)),
    ]
    classes = np.unique(np.concatenate(labels))
    if not 2 <= len(classes) <= MOST_CLASSES:
        raise SetupError(f"dataset: {len(classes)} classes; 2 to {MOST_CLASSES} are supported")
    train, test = (
        Examples(torch.from_numpy(x), torch.from_numpy(np.searchsorted(classes, y)))
        for x, y in zip(images, labels, strict=True)
    )
    return Dataset(train, test)


def _as_images(key: str, images: NDArray[Any]) -> NDArray[np.uint8]:
    """Return NCHW bytes."""
    if images.ndim == 3:
        images = images[:, None]
    elif images.ndim == 4 and images.shape[3] in (1, 3):
        images = images.transpose(0, 3, 1, 2)
    if images.ndim != 4 or images.shape[1] not in (1, 3) or images.dtype.kind not in "buif":
        raise SetupError(
            f"dataset: {key} is {images.dtype}{list(images.shape)}; it must be numbers shaped "
            "(images, height, width), with or without an axis of 1 or 3 channels first or last"
        )
    if not len(images) or not all(4 <= side <= LARGEST_SIDE for side in images.shape[2:]):
        raise SetupError(
            f"dataset: {key} must hold images with sides of 4 to {LARGEST_SIDE} pixels"
        )
    if images.dtype != np.uint8:
        low, high = images.min(), images.max()
        whole = bool((images % 1 == 0).all())
        if not 0 <= low <= high <= (255 if whole or high > 32 else 1):
            raise SetupError(
                f"dataset: {key} runs from {low:g} to {high:g}; "
                "save pixels in 0..1 or 0..255, without normalization"
            )
        images = np.rint(images * (255.0 if high <= 1 else 1.0))
    return np.array(images, dtype=np.uint8, order="C")


def _as_labels(key: str, labels: NDArray[Any], count: int) -> NDArray[Any]:
    if labels.shape not in ((count,), (count, 1)):
        raise SetupError(
            f"dataset: {key} is {labels.shape}, not one label for each of {count} images"
        )
    if labels.dtype.kind == "f" and not (labels % 1 == 0).all():
        raise SetupError(f"dataset: {key} holds labels that are not whole numbers")
    return labels.ravel()
