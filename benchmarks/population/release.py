"""Release 0.1 of the library, taken from git history, to run beside today's."""

import atexit
import importlib
import subprocess
import sys
import tarfile
from functools import cache
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType

_COMMIT, _NAME = "7bbfe37", "flwr_sepal_0_1"


@cache
def first_release() -> ModuleType:
    """Import it under another name. Nothing else in it is changed."""
    command = ["git", "archive", _COMMIT, "flwr_sepal"]
    archive = subprocess.check_output(command, cwd=Path(__file__).parents[2])
    folder = TemporaryDirectory()
    atexit.register(folder.cleanup)
    with tarfile.open(fileobj=BytesIO(archive)) as files:
        files.extractall(folder.name, filter="data")
    package = Path(folder.name, "flwr_sepal").rename(Path(folder.name, _NAME))
    for module in package.rglob("*.py"):
        module.write_bytes(module.read_bytes().replace(b"flwr_sepal", _NAME.encode()))
    sys.path.append(folder.name)
    return importlib.import_module(_NAME)
