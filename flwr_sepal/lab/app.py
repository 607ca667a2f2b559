"""Find the Flower App, and lay it out for Flower."""

import shutil
from pathlib import Path

import flwr_sepal

_HOME = Path(flwr_sepal.__path__[-1])  # the installed package, or the checkout's root
_APP = _HOME / "app" if Path(flwr_sepal.__file__).parent == _HOME else _HOME

OFF_SWITCHES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def copy_app(parent: Path) -> Path:
    """Make a folder that `flwr run` takes, with the packages side by side as in the checkout."""
    app = parent / "sepal"
    for source in (
        _HOME / "attacks",
        _HOME / "strategies",
        _APP / "client_app",
        _APP / "server_app",
    ):
        shutil.copytree(source, app / source.name)
    shutil.copy(_APP / "pyproject.toml", app)
    return app
