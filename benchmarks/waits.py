"""Time what users wait for, through the commands that they type."""

import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.searching import STANDARD
from flwr_sepal.store.folder import RunFolder

_SEPAL = [sys.executable, "-c", "from flwr_sepal.cli import main; main()"]


def _seconds(command: list[Any], tries: int = 1) -> float:
    times = []
    for _ in range(tries):
        started = time.perf_counter()
        done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True)
        times.append(time.perf_counter() - started)
        if done.returncode not in (0, 3):
            raise RuntimeError(done.stderr.decode())
    return min(times)


def _run(out: Path, pairs: list[str]) -> tuple[float, float]:
    """Return the seconds until round 1 is shown, and until the end."""
    started = time.perf_counter()
    with subprocess.Popen([*_SEPAL, "run", *pairs, "--out", out], stdout=subprocess.PIPE) as run:
        shown = [time.perf_counter() for line in run.stdout or () if line.startswith(b"round")]
    return shown[0] - started, time.perf_counter() - started


def waits(scratch: Path) -> dict[str, Any]:
    small, large = scratch / "small", scratch / "large"
    seconds = {"sepal --help": _seconds([*_SEPAL, "--help"], 3)}
    for name, module in (("a greeting", "app"), ("training", "training")):
        command = [sys.executable, "-c", f"import client_app.{module}"]
        seconds[f"a deployed node's imports, for {name}"] = _seconds(command, 2)
    runs = {
        "the defaults": (small, []),
        "the standard setting": (large, [f"{k}={v}" for k, v in STANDARD.items()]),
    }
    for name, (folder, pairs) in runs.items():
        first, last = _run(folder, pairs)
        seconds[f"sepal run with {name}, to the end of round 1"] = first
        seconds[f"sepal run with {name}, to its report"] = last
    rows = RunFolder(large).rounds()
    updates = sum(len(row["verdicts"]) for row in rows)
    seconds["one client's training in that run"] = sum(r["client_seconds"] for r in rows) / updates
    seconds["sepal report on that run"] = _seconds([*_SEPAL, "report", large])
    seconds["sepal scan on that run"] = _seconds([*_SEPAL, "scan", large])
    repaired = scratch / "repaired.safetensors"
    seconds["sepal purify on that run"] = _seconds([*_SEPAL, "purify", large, "--out", repaired])
    return seconds
