"""Decode image files to bytes of one size, on one scale for the whole data set."""

import re
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, IMAGELENGTH, IMAGEWIDTH, TiffImageFile

from flwr_sepal.errors import SetupError

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_UNREADABLE = (OSError, SyntaxError, ValueError, Image.DecompressionBombError)
_SIZED = 200  # images that decide the usual size

Sides = tuple[int, int]
Depth = Literal["8-bit", "deep grey", "deep colour"]

_WHITES: dict[Depth, tuple[int, ...]] = {
    "8-bit": (1, 255),
    "deep grey": (1, *(2**bits - 1 for bits in (8, 10, 12, 14, 16))),
    "deep colour": (255,),  # Pillow yields only the high byte
}
"""The values that can stand for white. The lowest that no file of that depth exceeds is taken."""


@dataclass(frozen=True)
class _Seen:
    """What decoding a file showed. `peak` is its largest value before scaling and resizing."""

    depth: Depth
    peak: int
    transparent: bool
    several_frames: bool


def is_picture(path: Path) -> bool:
    """Tell by its content whether a file is an image, even of a format that is not read here."""
    try:
        with Image.open(path) as image:
            return not isinstance(image, ImageFile.StubImageFile)  # HDF5 and the like
    except _UNREADABLE:
        return False


def usual_sides(files: Sequence[Path]) -> Sides:
    """Return the median height and width of the upright images, from their headers."""
    sizes = []
    for file in files[:: 1 + len(files) // _SIZED]:
        with _opened(file) as image:
            size = image.size
            if isinstance(image, TiffImageFile):  # whose `size` may be upright already
                size = image.tag_v2[IMAGEWIDTH], image.tag_v2[IMAGELENGTH]
            turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            sizes.append(size if turned else size[::-1])
    height, width = map(statistics.median_low, zip(*sizes, strict=True))
    return height, width


def decode_all(files: Sequence[Path], sides: Sides) -> tuple[NDArray[np.uint8], list[str]]:
    """Return the images as NCHW with three channels, and notes on how they were read."""
    images = np.empty((len(files), 3, *sides), np.uint8)
    whites = {depth: choices[-1] for depth, choices in _WHITES.items()}

    def fill(rows: Sequence[int]) -> list[_Seen]:
        def fill_part(part: NDArray[np.intp]) -> list[_Seen]:
            return [_decode(files[row], whites, images[row]) for row in part]

        with ThreadPoolExecutor(4) as pool:
            return [each for part in pool.map(fill_part, np.array_split(rows, 64)) for each in part]

    seen, notes = fill(range(len(files))), []
    for depth, choices in _WHITES.items():
        rows = [row for row, each in enumerate(seen) if each.depth == depth]
        peak = max((seen[row].peak for row in rows), default=0)
        if rows and depth == "deep colour" and peak < 64:
            raise SetupError(
                f"{files[rows[0]]} and the other 16-bit images with colour or transparency use 14 "
                "bits or fewer, and would be nearly black; save them with 8 bits, or as plain grey"
            )
        white = min(choice for choice in choices if choice >= peak)
        if peak and white != whites[depth]:
            whites[depth] = white
            fill(rows)
        if peak and white != 255:
            notes.append(f"{len(rows):,} files reach {peak:,}, so {white:,} is read as white")
    if any(each.transparent for each in seen) and images.min() >= 254:
        raise SetupError(
            f"{files[0]} and all other images are blank once transparency becomes white; "
            "save them on a background"
        )
    if stacks := sum(each.several_frames for each in seen):
        notes.append(f"{stacks:,} files have several frames, and only the first is read")
    return images, notes


def to_grey(images: NDArray[np.uint8]) -> NDArray[np.uint8]:
    rows = Image.fromarray(images.transpose(0, 2, 3, 1).reshape(len(images), -1, 3))
    return np.array(rows.convert("L")).reshape(len(images), 1, *images.shape[2:])


@contextmanager
def _opened(path: Path) -> Iterator[ImageFile.ImageFile]:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            yield image
    except _UNREADABLE as error:
        raise SetupError(
            f"{path} cannot be read as an image ({error}); save it as PNG or JPEG, or remove it"
        ) from error


def _depth(image: ImageFile.ImageFile) -> Depth:
    if image.mode == "F":
        raise ValueError("its pixels are floats, of no known range")
    if image.mode.startswith("I"):
        return "deep grey"
    if isinstance(image, TiffImageFile):
        return "deep colour" if 16 in image.tag_v2.get(BITSPERSAMPLE, ()) else "8-bit"
    return "deep colour" if re.search(";16B", str(image.tile)) else "8-bit"


def _decode(path: Path, whites: dict[Depth, int], out: NDArray[np.uint8]) -> _Seen:
    with _opened(path) as stored:
        depth, several_frames = _depth(stored), getattr(stored, "is_animated", False)
        image = ImageOps.exif_transpose(stored)
        transparent = depth != "deep grey" and image.has_transparency_data
        if transparent:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        pixels = np.asarray(image if depth == "deep grey" else image.convert("RGB"))
        low, peak = int(pixels.min()), int(pixels.max())
        if low < 0 or peak > _WHITES[depth][-1]:
            raise ValueError(f"its pixels run from {low} to {peak}, outside 0..65535")
        if whites[depth] != 255:
            pixels = np.rint(pixels * (255 / whites[depth]))
        image = Image.fromarray(pixels.astype(np.uint8, copy=False)).convert("RGB")
        image = image.resize((out.shape[2], out.shape[1]), Image.Resampling.BILINEAR)
        out[:] = np.asarray(image).transpose(2, 0, 1)
    return _Seen(depth, peak, transparent, several_frames)
