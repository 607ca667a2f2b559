"""What all stored files share: a format version, and a way of writing that a crash cannot tear."""

import hashlib
import os
from pathlib import Path

from flwr_sepal.errors import SetupError

FORMAT_KEY, FORMAT_VERSION = "format-version", 1
"""Every stored file carries this version."""


def check_format(version: object, source: Path) -> None:
    if version != FORMAT_VERSION:
        raise SetupError(f"{source} has format version {version}; upgrade Sepal to read it")


def picture_name(png: bytes) -> str:
    """Name a trigger's picture by its content, so that it is kept once."""
    return f"triggers/{hashlib.sha256(png).hexdigest()[:16]}.png"


def write_durably(path: Path, data: bytes, mode: str = "wb") -> None:
    """Return only once the bytes are on the disk."""
    with path.open(mode) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def write_whole(path: Path, data: bytes, permissions: int = 0o666) -> None:
    """Replace a file in one step. If writing fails, as on a full disk, the old one stays."""
    draft = path.with_name(f"{path.name}.partial")
    try:
        draft.touch(permissions)
        write_durably(draft, data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
