"""Find the Flower App, and have it check experiments.

The app holds the tables of defenses and attacks. It is always run as another process.
"""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flwr_sepal.errors import RunError, SetupError
from flwr_sepal.lab.settings import Settings

APP_PACKAGES = ("attacks", "client_app", "server_app", "strategies")

_PACKAGE = Path(__file__).parents[1]
APP_FOLDER = _PACKAGE / "app" if (_PACKAGE / "app").is_dir() else _PACKAGE.parent
"""Inside the package when it came from a wheel, and the checkout's root otherwise."""

OFF_SWITCHES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


@dataclass(frozen=True)
class Checked:
    """Each experiment's complete settings or its problems, and the GPUs that the app can see."""

    results: list[Settings | SetupError]
    gpus: int

    def only(self) -> Settings:
        """Return the settings of a single experiment, or raise its problems."""
        (result,) = self.results
        if isinstance(result, SetupError):
            raise result
        return result


def app_command(name: str) -> list[str]:
    """Return a command that the app answers when it is run in `APP_FOLDER`."""
    return [sys.executable, "-m", "server_app", name]


def check(experiments: Sequence[Mapping[str, Any]], *, with_data: bool) -> Checked:
    request = {"experiments": experiments, "with-data": with_data}
    done = subprocess.run(
        app_command("check"),
        input=json.dumps(request, default=str).encode(),
        stdout=subprocess.PIPE,
        cwd=APP_FOLDER,
        env=os.environ | OFF_SWITCHES,
    )
    if done.returncode:
        raise RunError("the app failed while checking the settings")
    answer = json.loads(done.stdout)
    results = [
        SetupError(*each["problems"]) if "problems" in each else Settings.parse(each["settings"])
        for each in answer["verdicts"]
    ]
    return Checked(results, answer["gpus"])
