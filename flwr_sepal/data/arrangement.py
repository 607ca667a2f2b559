"""Tell from a folder's structure which of its subfolders are splits, and which are classes.

A structure that can be read in two ways is refused. The subfolders of a lone train/ are classes
whatever their names, so the user can always settle the matter.
"""

from collections import Counter
from collections.abc import Collection, Iterable

from flwr_sepal.data.roles import HELD_OUT, PLAIN, preferred, role_of
from flwr_sepal.data.splits import class_name
from flwr_sepal.data.tree import Folder
from flwr_sepal.errors import SetupError

_IF_CLASSES = "if they are classes, move them all into a new folder train/"


def find_splits(root: Folder, known: Collection[str] = ()) -> dict[str, Folder]:
    """Return the folder of classes for "train" and "test", as far as there is one.

    `known` are the names of the classes, if the caller has them.
    """
    if not root.filled:
        raise SetupError(
            f"{root.path} has no subfolder with images; give each class a subfolder, "
            "either directly or under train/ and test/"
        )
    if _has_classes(root, known) and not any(
        role_of(each.name) and _has_classes(each, known) for each in root.filled
    ):
        return {"train": root}
    if len(root.filled) == 1 and root.filled[0].name.lower() not in ("train", *PLAIN[2:]):
        inner = _unwrapped(root, known)
        return {"train": root} if inner is root else find_splits(root.filled[0], known)
    if _are_splits(root, known):
        return _chosen(root, known)
    _check_classes(root)
    return {"train": root}


def _names(folder: Folder) -> set[str]:
    return {class_name(each.name) for each in folder.filled}


def _has_classes(folder: Folder, known: Collection[str]) -> bool:
    return bool(folder.filled) and _names(folder) <= set(known)


def _unwrapped(folder: Folder, known: Collection[str]) -> Folder:
    """Step through folders that only wrap another, as unpacking an archive leaves them."""
    empty_class = not all(each.files for each in folder.folders)
    if len(folder.filled) != 1 or empty_class or _has_classes(folder, known):
        return folder
    inner = _unwrapped(folder.filled[0], known)
    wraps = len(inner.filled) > 1 or _has_classes(inner, known) or role_of(inner.name)
    return inner if wraps else folder


def _are_splits(root: Folder, known: Collection[str]) -> bool:
    """Splits outnumber the folders beside them; a class called "bullet train" does not."""
    named = [each for each in root.filled if role_of(each.name)]
    plain = {role_of(each.name) for each in named if each.name.lower() in PLAIN and each.filled}
    roles = {role_of(each.name) for each in named}
    return (
        (len(named) == len(root.filled) and (len(roles) > 1 or any(f.filled for f in named)))
        or any(_has_classes(each, known) for each in named)
        or ("train" in plain and len(plain) > 1)
        or ("train" in roles and len(roles) > 1 and 2 * len(named) >= len(root.filled))
    )


def _chosen(root: Folder, known: Collection[str]) -> dict[str, Folder]:
    splits = {}
    for split, roles in (("train", ("train",)), ("test", HELD_OUT)):
        found = {f.name: _unwrapped(f, known) for f in root.filled if role_of(f.name) in roles}
        labelled = [name for name, folder in found.items() if folder.filled]
        usual = PLAIN[:2] if split == "train" else PLAIN[2:]
        if name := preferred(labelled, usual, f"the {split} split of {root.path}"):
            splits[split] = found[name]
            known = known or _names(found[name])
        elif found and split == "train":
            break
    if not splits:
        raise SetupError(
            f"{root.path} has {_listed(root.filled)}, named like splits but without class folders; "
            f"give each class a subfolder in them, or, {_IF_CLASSES}"
        )
    return splits


def _check_classes(root: Folder) -> None:
    """Refuse subfolders that may as well be splits, sites or copies as classes."""
    seen = Counter(name for each in root.filled for name in _names(each))
    repeated = {name for name, count in seen.items() if count > 1}
    inner = [sub for each in root.filled for sub in each.filled if class_name(sub.name) in repeated]
    if len(repeated) > 1 and _most_of(root, inner):
        raise SetupError(
            f"{root.path} has {_listed(root.filled)} with the same subfolders, "
            f"{sorted(repeated)[:5]}, so either level could be the classes; arrange the images as "
            f"train/CLASS/ and test/CLASS/, or, {_IF_CLASSES}"
        )
    for each in root.filled:
        inside = _unwrapped(each, ())
        like_train = role_of(each.name) == "train" and _most_of(each, inside.filled)
        repeats_root = len(_names(inside) & _names(root)) > 1
        if len(inside.filled) > 1 and (like_train or repeats_root):
            others = _listed(other for other in root.filled if other is not each)
            raise SetupError(
                f"{each.path} could be a split with the classes {_listed(inside.filled)}, or a "
                f"class beside {others}; keep only train/CLASS/ and test/CLASS/ in {root.path}, "
                f"or, {_IF_CLASSES}"
            )


def _most_of(folder: Folder, parts: Iterable[Folder]) -> bool:
    return 2 * sum(len(part.images) for part in parts) > len(folder.images)


def _listed(folders: Iterable[Folder]) -> list[str]:
    return [folder.name for folder in folders][:5]
