"""A folder of runs that sweeps share, looked up by their settings."""

import hashlib
import json
import re
from pathlib import Path

from flwr_sepal.factories import Factory
from flwr_sepal.lab.settings import Settings
from flwr_sepal.store.folder import Row, RunFolder


class RunStore:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self._finished = {
            self._key(Settings.parse(summary["settings"])): (summary, file.stat().st_mtime)
            for file in sorted(self.path.glob("*/summary.json"), key=lambda f: f.stat().st_mtime)
            if (summary := RunFolder(file.parent).summary())
        }

    @staticmethod
    def _key(settings: Settings) -> str:
        return json.dumps(settings.portable(), sort_keys=True)

    @staticmethod
    def _data_changed(settings: Settings) -> float:
        """Return when the user's own data or model was last saved."""
        data = Path(settings.dataset)
        files = [data, *data.rglob("*")] if data.is_absolute() else []
        if ":" in settings.model and (code := Factory.parse(settings.model, Path.cwd()).file):
            files.append(code)
        return max((file.stat().st_mtime for file in files if file.exists()), default=0.0)

    def find(self, settings: Settings) -> Row | None:
        """Return the summary of a run with these very settings, unless its inputs are newer."""
        summary, finished = self._finished.get(self._key(settings), (None, 0.0))
        return summary if finished >= self._data_changed(settings) else None

    def folder_for(self, settings: Settings) -> Path:
        identity = f"{self._key(settings)}{self._data_changed(settings)}"
        stem = re.sub(r"[^\w+-]", "-", f"{settings.defense}_{settings.attack}")
        return self.path / f"{stem}_{hashlib.sha256(identity.encode()).hexdigest()[:10]}"
