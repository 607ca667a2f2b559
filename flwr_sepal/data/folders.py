"""Read a folder of images, with one subfolder for each class."""

import statistics
import unicodedata
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from flwr_sepal.data.splits import Split, check_size
from flwr_sepal.errors import SetupError

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
# The last four cannot be read. They are listed so that they are refused rather than skipped.
_SUFFIXES = ".png .jpg .jpeg .jfif .bmp .gif .tif .tiff .webp .ppm .pgm .heic .heif .avif .dcm"
_SPLITS = {
    "train": ("train", "training"),
    "test": ("test", "testing", "val", "valid", "validation"),
}
_SIZED = 200  # images that decide the usual size

Listing = list[tuple[Path, str]]
Sides = tuple[int, int]


def read_folder(path: Path, sides: Sides | None, channels: int | None) -> dict[str, Split]:
    """Return the splits "train" and "test", as far as the folder has them.

    Images are resized to `sides`, by default the median height and width. Without `channels`, they
    get one if all are grey.
    """
    listings = _splits(path)
    everything = [file for listing in listings.values() for file, _ in listing]
    sides = sides or _usual_sides(everything[:: 1 + len(everything) // _SIZED])
    for listing in listings.values():
        check_size(str(path), len(listing), (channels or 3, *sides), "set image-size")
    images = {split: _decode_all(listing, sides) for split, listing in listings.items()}
    if channels is None and all((each == each[:, :1]).all() for each in images.values()):
        channels = 1
    return {
        split: Split.of(
            _grey(images[split]) if channels == 1 else images[split],
            np.array([name for _, name in listing]),
        )
        for split, listing in listings.items()
    }


def _splits(path: Path) -> dict[str, Listing]:
    inner = {child.name.lower(): child for child in _visible(path) if child.is_dir()}
    listings = {}
    for split, names in _SPLITS.items():
        found = (_listing(inner[name]) for name in names if name in inner)
        if listing := next(filter(None, found), None):  # a split without labels is no use
            listings[split] = listing
    if "train" not in listings:
        listings = listings if len(inner) == 1 and listings else {"train": _listing(path)}
    if not all(listings.values()):
        raise SetupError(
            f"{path} has no subfolder with images; give each class a subfolder, "
            "either directly or under train/ and test/"
        )
    return listings


def _visible(folder: Path) -> list[Path]:
    """List a folder in an order that every system agrees on, without what systems leave in it."""
    kept = (p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX", "@eaDir")))
    return sorted(kept, key=lambda path: unicodedata.normalize("NFC", path.name))


def _images_under(folder: Path) -> Iterator[Path]:
    for path in _visible(folder):
        if path.is_dir():
            yield from _images_under(path)
        elif path.suffix.lower() in _SUFFIXES.split():
            yield path


def _listing(folder: Path) -> Listing:
    classes = filter(Path.is_dir, _visible(folder))
    return [(file, each.name) for each in classes for file in _images_under(each)]


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise SetupError(
            f"{path} cannot be read as an image ({error}); save it as PNG or JPEG, or remove it"
        ) from error


def _usual_sides(files: Sequence[Path]) -> Sides:
    sizes = []
    for file in files:
        with _opened(file) as image:
            turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            sizes.append(image.size if turned else image.size[::-1])
    height, width = map(statistics.median_low, zip(*sizes, strict=True))
    return height, width


def _decode(path: Path, sides: Sides) -> NDArray[np.uint8]:
    with _opened(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):  # 16 bits, which `convert` would clip
            image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
        elif image.mode == "F":
            raise ValueError("its pixels are floats, of no known range")
        if image.has_transparency_data:
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        image = image.convert("RGB").resize(sides[::-1], Image.Resampling.BILINEAR)
        return np.asarray(image).transpose(2, 0, 1)


def _decode_all(listing: Listing, sides: Sides) -> NDArray[np.uint8]:
    images = np.empty((len(listing), 3, *sides), np.uint8)

    def fill(rows: NDArray[np.intp]) -> None:
        for row in rows:
            images[row] = _decode(listing[row][0], sides)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fill, np.array_split(np.arange(len(listing)), 64)))
    return images


def _grey(images: NDArray[np.uint8]) -> NDArray[np.uint8]:
    rows = Image.fromarray(images.transpose(0, 2, 3, 1).reshape(len(images), -1, 3))
    return np.array(rows.convert("L")).reshape(len(images), 1, *images.shape[2:])
