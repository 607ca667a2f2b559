"""Read a folder of images, with one subfolder for each class."""

from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from flwr_sepal.data.arrangement import find_splits
from flwr_sepal.data.description import some
from flwr_sepal.data.pictures import Sides, decode_all, is_picture, to_grey, usual_sides
from flwr_sepal.data.splits import Split, check_size, class_name
from flwr_sepal.data.tree import Folder


def read_folder(
    path: Path, sides: Sides | None, channels: int | None, known: Collection[str] = ()
) -> dict[str, Split]:
    """Return the splits "train" and "test", as far as the folder has them.

    Images are resized to `sides`, by default the median height and width. Without `channels`, they
    get one if all are grey. `known` are the names of the classes, if the caller has them.
    """
    root = Folder.at(path)
    found = find_splits(root, known)
    classes = {split: list(filter(_is_class, folder.folders)) for split, folder in found.items()}
    counts = {split: [len(each.images) for each in classes[split]] for split in found}
    files = [file for split in found for each in classes[split] for file in each.images]
    sides = sides or usual_sides(files)
    for split in found:
        check_size(str(path), sum(counts[split]), (channels or 3, *sides), "set image-size")
    images, notes = decode_all(files, sides)
    if channels == 1 or (channels is None and all((each == each[:1]).all() for each in images)):
        images = to_grey(images)
    notes += _unread(root, set(files))
    parts = np.split(images, np.cumsum([sum(counts[split]) for split in found])[:-1])
    return {
        split: Split(
            part,
            np.repeat(np.arange(len(classes[split])), counts[split]),
            [class_name(each.name) for each in classes[split]],
            str(folder.path),
            tuple(notes),
        )
        for (split, folder), part in zip(found.items(), parts, strict=True)
    }


def _is_class(folder: Folder) -> bool:
    """A folder of documents is none. An empty one is, since it takes up a class's number."""
    return bool(folder.images) or not folder.files or any(map(is_picture, folder.files[:20]))


def _unread(root: Folder, read: set[Path]) -> Iterator[str]:
    images = set(root.images)
    places = Counter(file.relative_to(root.path).parts[:-1][:1] for file in sorted(images - read))
    if places:
        counted = (f"{count:,} in {Path(*place)}/" for place, count in places.items())
        yield f"images that were not read: {some(counted)}"
    if kinds := Counter(file.suffix or "unsuffixed" for file in root.files if file not in images):
        counted = (f"{count:,} {kind}" for kind, count in kinds.most_common())
        yield f"other files that were not read: {some(counted)}"
