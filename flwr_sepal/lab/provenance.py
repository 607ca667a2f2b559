"""The keys of the code and the data that decide a run's result."""

import hashlib
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from flwr_sepal.factories import Factory
from flwr_sepal.lab.app import copy_app
from flwr_sepal.lab.registry import Catalog
from flwr_sepal.lab.settings import Settings
from flwr_sepal.lab.task import Task
from flwr_sepal.store.code_key import code_key
from flwr_sepal.store.data_key import data_key

_TABLES = ("attacks", "strategies", "flwr_sepal.attacks", "flwr_sepal.strategies")
"""They only choose, and the choice counts by itself."""
_NOT_SHARED = (
    "flwr_sepal.methods.sepal",
    "flwr_sepal.methods.sepal.*",
    "flwr_sepal.defense.bounds",
    "flwr_sepal.lab.evidence",
    __name__,
)
"""Every run imports the default defense, its bounds, the report's exhibits and these keys. They
decide a result only for a defense that imports them itself."""


class Provenance:
    """Reads each piece of code once, so make a new one to see later edits.

    `app` is the folder that holds `server_app`; by default it is the one that would be launched.
    """

    def __init__(self, catalog: Catalog | None = None, app: Path | None = None) -> None:
        self._catalog, self._app = catalog or Catalog.installed(), app
        self._key_of = cache(lambda root: code_key(root, ignore=_TABLES))

    def of(self, task: Task) -> dict[str, str]:
        """Return what a run's summary stores under `keys`."""
        return {"code": self.code(task.settings), "data": self.data(task)}

    def code(self, settings: Settings) -> str:
        """Key the chosen defense, attack, trigger and model, and the code that all runs share."""
        return hashlib.sha256(" ".join(self._parts(settings)).encode()).hexdigest()[:16]

    @staticmethod
    def data(task: Task) -> str:
        """Key the images, labels and given weights as read, whatever files they came from."""
        train, test = task.dataset.train, task.dataset.test
        return data_key(train.images, train.labels, test.images, test.labels, *task.given_weights())

    def _parts(self, settings: Settings) -> Iterator[str]:
        yield self._shared
        for table in (self._catalog.defenses, self._catalog.attacks, self._catalog.triggers):
            chosen = table.lookup(getattr(settings, table.kind))
            yield from (chosen.__qualname__, self._key_of(chosen.__module__))
        for name in (settings.defense, settings.attack, settings.trigger, settings.model):
            if ":" in name:
                factory = Factory.parse(name, Path.cwd())
                yield self._key_of(factory.file or factory.module)

    @cached_property
    def _shared(self) -> str:
        with TemporaryDirectory() as scratch:
            app = self._app or copy_app(Path(scratch))
            roots = (app / package / "app.py" for package in ("server_app", "client_app"))
            return code_key(*roots, ignore=_TABLES + _NOT_SHARED)
