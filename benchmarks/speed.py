"""Measure both sides of each speed target: ``python -m benchmarks.speed [PART ...]``.

Only the part `waits` needs Ray. Leave the machine idle meanwhile.
"""

import logging
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

from flwr_sepal.lab.app import OFF_SWITCHES

PARTS = ("cost", "search", "clients", "classes", "overhead", "baselines", "memory", "waits")


def measure(parts: Iterable[str], folder: Path | None = None) -> None:
    """Store each part's figures as soon as it is done."""
    os.environ.update(OFF_SWITCHES)  # before anything imports Flower
    import torch

    from benchmarks import large, searching, waits
    from benchmarks.store import RECORDS, hardware, stamp, store
    from strategies import DEFENSES

    logging.getLogger("flwr").setLevel(logging.WARNING)
    for part in parts:
        torch.set_num_threads(1)
        home = next(each for each in (searching, large, waits) if hasattr(each, part))
        chosen = {DEFENSES.lookup(name).__module__ for name in DEFENSES if part == "baselines"}
        code = stamp(home.__name__, "attacks.base", "attacks.triggers", *chosen)
        with TemporaryDirectory() as scratch:
            figures = getattr(home, part)(Path(scratch))
        print(part, figures, flush=True)
        name = f"speed-{part}{'-gpu' * torch.cuda.is_available()}"
        store(name, {**code, "hardware": hardware(), "figures": figures}, folder or RECORDS)


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"there is no part {min(unknown)}; choose from {', '.join(PARTS)}")
    measure(sys.argv[1:] or PARTS)
