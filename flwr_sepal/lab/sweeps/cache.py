"""A folder of runs that sweeps share, looked up by their settings, code and data."""

import hashlib
import itertools
import json
import re
from pathlib import Path

from flwr_sepal.errors import SetupError
from flwr_sepal.lab.provenance import Provenance
from flwr_sepal.lab.settings import Settings
from flwr_sepal.lab.task import Task
from flwr_sepal.store.folder import RunFolder


class RunStore:
    """Reads each data set and piece of code once, so make a new one to see later edits."""

    def __init__(self, path: Path) -> None:
        self.path, self._provenance = path.resolve(), Provenance()
        self._data: dict[tuple[str | int, ...], str | None] = {}

    def folder_for(self, settings: Settings) -> RunFolder:
        """Return the folder in which this very run has finished, or is to be run or resumed."""
        keys = {"code": self._provenance.code(settings), "data": self._data_key(settings)}
        identity = json.dumps([settings.portable(), keys], sort_keys=True)
        names = (name.rpartition(":")[2][:40] for name in (settings.defense, settings.attack))
        stem = re.sub(r"[^\w+-]", "-", "_".join(names))

        def candidate(attempt: int) -> RunFolder:
            digest = hashlib.sha256(f"{identity}{attempt}".encode()).hexdigest()
            return RunFolder(self.path / f"{stem}_{digest[:10]}")

        # A run stores the keys of what it loaded, which differ if that was edited as it started.
        return next(
            folder
            for folder in map(candidate, itertools.count())
            if (summary := folder.summary()) is None or summary.get("keys", keys) == keys
        )

    def _data_key(self, settings: Settings) -> str | None:
        source = settings.dataset, settings.data_dir, settings.image_size, settings.initial_model
        if source not in self._data:
            try:
                self._data[source] = Provenance.data(Task(settings))
            except SetupError:  # each run that needs this data says why, and the others go on
                self._data[source] = None
        return self._data[source]
