"""The files under a folder, listed once, in an order that every system agrees on."""

import unicodedata
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from flwr_sepal.errors import SetupError

# The last four cannot be read. They are listed so that they are refused rather than skipped.
_SUFFIXES = ".png .jpg .jpeg .jfif .bmp .gif .tif .tiff .webp .ppm .pgm .heic .heif .avif .dcm"
_LEFT_BY_SYSTEMS = (".", "__macosx", "@eadir", "thumbs.db", "desktop.ini")


@dataclass(frozen=True, eq=False)
class Folder:
    """`entries` are its subfolders and files, without hidden ones."""

    path: Path
    entries: tuple[Self | Path, ...]

    @classmethod
    def at(cls, path: Path, above: tuple[Path, ...] = ()) -> Self:
        if (real := path.resolve()) in above:
            raise SetupError(f"{path} is a link to a folder that contains it; remove the link")
        try:
            kept = [p for p in path.iterdir() if not p.name.lower().startswith(_LEFT_BY_SYSTEMS)]
            kept.sort(key=lambda each: unicodedata.normalize("NFC", each.name))
            return cls(path, tuple(cls.at(p, (*above, real)) if p.is_dir() else p for p in kept))
        except OSError as error:
            raise SetupError(f"{path} cannot be listed: {error.strerror}") from error

    @property
    def name(self) -> str:
        return self.path.name

    @cached_property
    def folders(self) -> list[Self]:
        return [entry for entry in self.entries if not isinstance(entry, Path)]

    @cached_property
    def filled(self) -> list[Self]:
        """The subfolders that have images, at any depth."""
        return [folder for folder in self.folders if folder.images]

    @cached_property
    def files(self) -> list[Path]:
        """Every file, at any depth."""
        nested = ([entry] if isinstance(entry, Path) else entry.files for entry in self.entries)
        return [file for files in nested for file in files]

    @cached_property
    def images(self) -> list[Path]:
        suffixes = _SUFFIXES.split()
        return [file for file in self.files if file.suffix.lower() in suffixes]
