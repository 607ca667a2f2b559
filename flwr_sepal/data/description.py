"""Say what was read, so that the user can check it before anything trains on it."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from flwr_sepal.nn.images import Examples

_SHOWN = 20
_NEARLY_BLACK = 32


def describe(
    splits: Mapping[str, Examples], names: Sequence[str], notes: Iterable[str] = ()
) -> str:
    """Return plain lines on splits of byte images. Each split's key is its heading."""
    lines = []
    for heading, examples in splits.items():
        pixels = examples.images.numpy()
        channels, height, width = pixels.shape[1:]
        lines.append(
            f"{heading}: {len(pixels):,} {'grey' if channels == 1 else 'colour'} images of "
            f"{height}x{width}, pixels {pixels.min()}..{pixels.max()}, mean {pixels.mean():.0f}"
            + (" (nearly black)" if pixels.max() < _NEARLY_BLACK else "")
        )
    counts = [np.bincount(each.labels.numpy(), minlength=len(names)) for each in splits.values()]
    classes = (
        (name if name == str(number) else f"{number}={name}")
        + f" ({' + '.join(f'{count[number]:,}' for count in counts)})"
        for number, name in enumerate(names)
    )
    lines += [f"{len(names)} classes: {some(classes)}", *notes]
    return "\n".join(map(_printable, lines))


def some(items: Iterable[str]) -> str:
    """Join the first few items, and count the rest."""
    items = list(items)
    rest = [f"and {len(items) - _SHOWN:,} more"] if len(items) > _SHOWN else []
    return ", ".join(items[:_SHOWN] + rest)


def _printable(line: str) -> str:
    """Escape what a terminal would obey in the names of users' files."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)
