"""The records of benchmarks other than sweeps, and the mark for figures of other code."""

import json
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from flwr_sepal.report.table import markdown_table
from flwr_sepal.store.code_key import code_key
from flwr_sepal.store.files import FORMAT_KEY, FORMAT_VERSION, write_whole

RECORDS = Path(__file__).with_name("records")
MARK = "\N{DAGGER}"
_FOOTNOTE = f"\n{MARK} Measured with code or settings that have changed since.\n"


def stamp(*modules: str) -> dict[str, Any]:
    """Return the part of a record that ties it to the modules that measure it, and to all that they
    import. Take it before measuring, since the files may be edited meanwhile."""
    return {"code": {"modules": sorted(modules), "key": code_key(*modules, ignore=[__name__])}}


def is_current(record: dict[str, Any]) -> bool:
    """Tell whether a record has a `stamp`, and today's code would get the same."""
    try:
        return "code" in record and stamp(*record["code"]["modules"])["code"] == record["code"]
    except ModuleNotFoundError:
        return False


def marked_table(header: Sequence[str], rows: Sequence[tuple[Sequence[str], bool]]) -> str:
    """Each row comes with whether all its figures are current."""
    marked = [[name + f" {MARK}" * (not current), *rest] for (name, *rest), current in rows]
    return markdown_table(header, marked) + _FOOTNOTE * any(not current for _, current in rows)


def store(name: str, values: dict[str, Any], folder: Path = RECORDS) -> None:
    text = json.dumps({FORMAT_KEY: FORMAT_VERSION, **values}, indent=1)
    write_whole(folder / f"{name}.json", f"{text}\n".encode())


def recall(name: str, folder: Path = RECORDS) -> dict[str, Any]:
    path = folder / f"{name}.json"
    return json.loads(path.read_bytes()) if path.exists() else {}


def hardware() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    threads = torch.get_num_threads()
    return f"{named[1] if named else platform.machine()}, {threads} thread{'s' * (threads > 1)}"
