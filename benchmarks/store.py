"""The records of benchmarks other than runs."""

import json
import platform
import re
from pathlib import Path
from typing import Any

import torch

from flwr_sepal.store.files import FORMAT_KEY, FORMAT_VERSION, write_whole

RECORDS = Path(__file__).with_name("records")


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
