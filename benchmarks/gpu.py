"""Measure on a GPU, without Ray, in pieces: ``python -m benchmarks.gpu FOLDER [KEY=VALUE ...]``.

Each call works for at most nine minutes, and the next goes on from there: first the timings of
`benchmarks.speed`, then SuDA's Table 1 with ResNet-18. Pairs narrow that sweep. The exit status
is 0 once all is done, and 1 while work remains.
"""

import multiprocessing
import sys
import time
from pathlib import Path

import torch

from benchmarks.speed import PARTS, measure
from benchmarks.store import recall
from flwr_sepal.lab.config_files import parse_pairs
from flwr_sepal.lab.sweeps.plan import Sweep
from flwr_sepal.lab.sweeps.runner import Plan

SECONDS = 540


def main(folder: Path, pairs: list[str]) -> bool:
    deadline = time.monotonic() + SECONDS
    folder.mkdir(parents=True, exist_ok=True)
    missing = [
        part for part in PARTS if part != "waits" and not recall(f"speed-{part}-gpu", folder)
    ]
    timings = multiprocessing.get_context("spawn").Process(target=measure, args=(missing, folder))
    timings.start()
    timings.join(SECONDS)
    timings.kill()
    if timings.exitcode != 0:
        return False
    plan = Plan.of(Sweep.load("suda-table-1", parse_pairs(pairs)))
    plan.run(folder, print, jobs=1, in_process=True, seconds=deadline - time.monotonic())
    results = plan.results(folder)
    results.write(folder)
    return not results.missing


if __name__ == "__main__":
    if len(sys.argv) < 2 or not torch.cuda.is_available():
        sys.exit(f"This needs a CUDA device and a folder.\n\n{__doc__}")
    sys.exit(0 if main(Path(sys.argv[1]), sys.argv[2:]) else "Work remains; run this again.")
