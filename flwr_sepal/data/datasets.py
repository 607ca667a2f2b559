"""Load a data set by name, from an .npz file or from a folder of images."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch

from flwr_sepal.data.arrays import as_split, read_npz
from flwr_sepal.data.description import describe
from flwr_sepal.data.names import DATASETS, SAMPLE, TORCHVISION
from flwr_sepal.data.splits import MOST_CLASSES, Split, in_order
from flwr_sepal.errors import SetupError, suggest
from flwr_sepal.nn.images import Examples, Shape

_TEST_EVERY = 5


@dataclass(frozen=True)
class Layout:
    """The shape of a data set's images, and the name of each class in the order of its labels."""

    shape: Shape
    names: tuple[str, ...]


@dataclass(frozen=True)
class Dataset:
    """A training and a test split, with byte pixels and labels that count from 0.

    `origins` says where each of the two came from, and `notes` how they were read.
    """

    train: Examples
    test: Examples
    names: tuple[str, ...]
    origins: tuple[str, str] = ("memory", "memory")
    notes: tuple[str, ...] = ()

    @property
    def shape(self) -> Shape:
        channels, height, width = self.train.images.shape[1:]
        return channels, height, width

    @property
    def classes(self) -> int:
        return len(self.names)

    @property
    def layout(self) -> Layout:
        return Layout(self.shape, self.names)

    def describe(self) -> str:
        """Say what was read: the splits, their counts, size and range, and the classes."""
        splits = zip(("train", "test"), self.origins, (self.train, self.test), strict=True)
        headed = {f"{name} ({origin})": split for name, origin, split in splits if len(split)}
        return describe(headed, self.names, self.notes)


def load_dataset(name: str, data_dir: str, side: int | None = None) -> Dataset:
    """Without a test split, every fifth image of each class is set aside as one."""
    splits = read_splits(name, data_dir, (side, side) if side else None)
    if "train" not in splits:
        raise SetupError(f"dataset={name!r} has a test split but no training split")
    main = splits["train"]
    names = in_order(main.names)
    if empty := sorted(set(names) - set(main.present)):
        raise SetupError(
            f"the class folders {empty[:5]} in {main.origin} have no images with a known suffix, "
            "such as .png or .jpg; add some, or remove the folders"
        )
    if not 2 <= len(names) <= MOST_CLASSES:
        raise SetupError(
            f"dataset={name!r} has {len(names)} classes, {list(names[:3])} first; "
            f"2 to {MOST_CLASSES} are supported"
        )
    train = main.numbered(names, "the training split")
    if "test" in splits:
        test, origin = splits["test"].numbered(names, "the training split"), splits["test"].origin
    else:
        aside = torch.zeros(len(train), dtype=torch.bool)
        aside[train.labels.argsort(stable=True)[_TEST_EVERY - 1 :: _TEST_EVERY]] = True
        train, test = train[~aside], train[aside]
        origin = "every fifth image, set aside"
    if train.images.shape[1:] != test.images.shape[1:]:
        shapes = (list(split.images.shape[1:]) for split in (train, test))
        raise SetupError("the training images are {} but the test images {}".format(*shapes))
    return Dataset(train, test, names, (main.origin, origin), main.notes)


def load_own_data(name: str, data_dir: str, layout: Layout) -> Dataset:
    """Load one node's data to fit its federation's. It may lack some of the classes."""
    train = main_split(read_splits(name, data_dir, layout.shape[1:], layout.shape[0], layout.names))
    if train.images.shape[1:] != layout.shape:
        raise SetupError(
            f"this node's images are {list(train.images.shape[1:])}, and the server's "
            f"{list(layout.shape)} (channels, height, width); resize them"
        )
    examples = train.numbered(layout.names, "the server's data set")
    return Dataset(examples, examples[:0], layout.names, (train.origin, "none"), train.notes)


def main_split(splits: dict[str, Split]) -> Split:
    return splits.get("train") or splits["test"]


def read_splits(
    name: str,
    data_dir: str,
    sides: tuple[int, int] | None = None,
    channels: int | None = None,
    known: Collection[str] = (),
) -> dict[str, Split]:
    """A named data set is downloaded unless `data_dir` holds it: as torchvision's files, or as
    NAME.npz. `sides`, `channels` and the `known` names of classes apply to image folders."""
    try:
        return _read_splits(name, data_dir, sides, channels, known)
    except MemoryError:
        raise SetupError(
            f"{name} does not fit in memory; use fewer or smaller images, saved as uint8"
        ) from None


def _read_splits(
    name: str,
    data_dir: str,
    sides: tuple[int, int] | None,
    channels: int | None,
    known: Collection[str],
) -> dict[str, Split]:
    if name in TORCHVISION:
        root = Path(data_dir).expanduser()
        if not (root / f"{name}.npz").is_file():
            return _from_torchvision(name, root)
        name = str(root / f"{name}.npz")
    path = Path(__file__).with_name(f"{SAMPLE}.npz") if name == SAMPLE else Path(name).expanduser()
    if name and path.is_dir():
        from flwr_sepal.data.folders import read_folder  # only folders need Pillow

        return read_folder(path, sides, channels, known)
    if path.is_file() and path.suffix.lower() == ".npz":
        return _from_npz(path, path.stat().st_mtime_ns)
    if path.exists() or not (path.suffix or len(path.parts) > 1):
        raise SetupError(f"{name!r} is no .npz file, folder or data set; {suggest(name, DATASETS)}")
    raise SetupError(f"there is no file or folder {path.resolve()}; give its absolute path")


@lru_cache(maxsize=1)
def _from_npz(path: Path, _modified: int) -> dict[str, Split]:
    return read_npz(path)


@lru_cache(maxsize=1)
def _from_torchvision(name: str, root: Path) -> dict[str, Split]:
    from torchvision import datasets  # slow to import, and only named data sets need it

    splits = {}
    for split in ("train", "test"):
        which = {"split": split} if name == "svhn" else {"train": split == "train"}
        try:
            source = getattr(datasets, TORCHVISION[name])(root, download=True, **which)
        except (OSError, RuntimeError) as error:
            raise SetupError(
                f"dataset: {name} is not in {root}, and its download failed "
                f"({str(error).strip().splitlines()[-1]}); put torchvision's files there, "
                "point data-dir at them, or give an .npz file"
            ) from error
        labels = source.labels if name == "svhn" else source.targets
        splits[split] = replace(as_split(np.asarray(source.data), np.asarray(labels)), origin=name)
    return splits
