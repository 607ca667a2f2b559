"""Tell from the shapes of an .npz file's arrays which are images, and which are their labels."""

import re
from collections.abc import Mapping

from flwr_sepal.data.description import some
from flwr_sepal.data.roles import HELD_OUT, preferred, role_of, words
from flwr_sepal.errors import SetupError

Shapes = Mapping[str, tuple[int, ...]]
Pairs = dict[str, tuple[str, str]]

_USUAL = {
    "train": {"x_train": "y_train", "train_images": "train_labels", "x": "y", "images": "labels"},
    "test": {"x_test": "y_test", "test_images": "test_labels"},
}
_PARTNERS = _USUAL["train"] | _USUAL["test"]
_LABEL_WORD = re.compile("y|labels?|targets?")


def find_pairs(source: str, shapes: Shapes) -> Pairs:
    """Return the keys of the images and labels of "train" and "test", as far as there are any."""
    images = [key for key, shape in shapes.items() if _are_images(key, shape)]
    rest = {key: shape for key, shape in shapes.items() if key not in images}
    labels = {key: _labels_for(key, shapes[key], rest) for key in images}
    usable = [key for key in images if labels[key] or key.lower() in _PARTNERS]
    candidates = {
        "train": [
            key for key in usable if role_of(key) == "train" or key.lower() in _USUAL["train"]
        ]
        or [key for key in usable if not role_of(key)],
        "test": [key for key in usable if role_of(key) in HELD_OUT],
    }
    pairs: Pairs = {}
    for split, usual in _USUAL.items():
        if x := preferred(candidates[split], tuple(usual), f"the {split} images of {source}"):
            partner = usual.get(x.lower(), f"y_{split}")
            if not (y := preferred(labels[x], (partner,), f"the labels of {x} in {source}")):
                raise SetupError(f"{source} must hold {partner} too, but holds {some(shapes)}")
            pairs[split] = x, y
    if not pairs:
        raise SetupError(
            f"{source} must hold x_train, y_train, x_test and y_test, or x and y, "
            f"but holds {some(shapes) or 'nothing'}"
        )
    if "test" not in pairs:
        _check_none_held_out(source, shapes, *pairs["train"])
    return pairs


def _are_images(key: str, shape: tuple[int, ...]) -> bool:
    """A usual key keeps its meaning in any shape, so that a wrong shape is refused as such."""
    return key.lower() in _PARTNERS or (len(shape) > 2 and key.lower() not in _PARTNERS.values())


def _labels_for(key: str, shape: tuple[int, ...], rest: Shapes) -> list[str]:
    """Its usual partner, or else the arrays of its split that have a row for each image."""
    if usual := [other for other in rest if other.lower() == _PARTNERS.get(key.lower())]:
        return usual
    split = [other for other in rest if role_of(other) == role_of(key)]
    fitting = [other for other in split if _has_rows(rest[other], shape)]
    named = list(filter(_says_labels, split))
    misfits = named if role_of(key) else []  # taken, so that they are refused for their length
    return [other for other in fitting if other in named] or misfits or fitting


def _says_labels(key: str) -> bool:
    return any(map(_LABEL_WORD.fullmatch, words(key)))


def _has_rows(labels: tuple[int, ...], images: tuple[int, ...]) -> bool:
    return len(labels) in (1, 2) and images[:1] in (labels[:1], labels[1:])


def _check_none_held_out(source: str, shapes: Shapes, x: str, y: str) -> None:
    """Refuse further labelled images whose name does not say what they are for."""
    rest = {k: shape for k, shape in shapes.items() if k not in (x, y) and role_of(k) != "train"}
    for key, shape in rest.items():
        alike = len(shape) > 2 and shape[1:] == shapes[x][1:] and role_of(key) != "unlabelled"
        labels = [other for other in rest if _has_rows(rest[other], shape)]
        if shape == shapes[x]:  # as masks are, with ids beside them
            labels = list(filter(_says_labels, labels))
        if alike and labels:
            raise SetupError(
                f"{source} holds {key} beside {x}; if it is the test split, name it and its "
                "labels x_test and y_test, and otherwise leave it out"
            )
