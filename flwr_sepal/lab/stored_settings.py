"""The settings that a stored run began with, and what may differ when it resumes."""

from collections.abc import Iterator, Mapping
from typing import Any

from flwr_sepal.errors import SetupError
from flwr_sepal.lab.config_files import PLUG_INS, merge
from flwr_sepal.lab.settings import Settings
from flwr_sepal.store.folder import Row, RunFolder
from flwr_sepal.store.mappings import hyphenate


def stored_settings(folder: RunFolder) -> Settings:
    return Settings.parse(folder.config())


def with_stored_options(folder: RunFolder, values: Row) -> dict[str, Any]:
    """Give options that are not set the values that the run began with, since their defaults
    may have changed."""
    stored = stored_settings(folder).portable() if folder.config_path.exists() else {}
    kinds = [kind for kind in PLUG_INS if stored.get(kind) == values[kind]]
    return merge(
        {f"{kind}-options": stored[f"{kind}-options"] for kind in kinds}, hyphenate(values)
    )


def refuse_changes(folder: RunFolder, settings: Row) -> None:
    """Name each setting that differs from those that the stored run began with."""
    if not folder.config_path.exists():
        return
    before = dict(_leaves(stored_settings(folder).portable()))
    now = dict(_leaves(settings))
    if changed := sorted(k for k in before.keys() & now.keys() if before[k] != now[k]):
        raise SetupError(
            *(
                f"{key}={now[key]!r} differs from the {before[key]!r} that this run began "
                "with; change it back, or choose another folder"
                for key in changed
            )
        )


def _leaves(values: Row, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
