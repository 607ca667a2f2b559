"""Run draws under some defenses, and keep one line for each run."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from benchmarks.population.draws import draw
from benchmarks.population.federation import Federation
from benchmarks.population.release import first_release
from benchmarks.store import RECORDS, stamp
from flwr_sepal import FLSAD, Defended, Defense, Sepal

Run = dict[str, Any]

PUBLISHED = "held-out-4"

DEFENSES: dict[str, Callable[[], Defense | None]] = {
    "fedavg": lambda: None,
    "oracle": lambda: None,
    "sepal": Sepal,
    "sepal+data": Sepal,
    "flsad": FLSAD,
    "0.1": lambda: first_release().Sepal(),
}
_WITH_DATA = ("sepal+data", "flsad")
_WITHOUT_MAPS = ("mlp", "vit", "mixer")  # of two resolutions, between which FLSAD distils
_WORKS, _OVER_FLOOR = 50, 25


def _path(part: str) -> Path:
    return RECORDS / f"population-{part}.jsonl"


def stored(part: str) -> dict[tuple[str, int], Run]:
    """Return the latest run of each label and draw."""
    lines = _path(part).read_text().splitlines() if _path(part).exists() else []
    return {(run["label"], run["number"]): run for run in map(json.loads, lines)}


def works(runs: dict[tuple[str, int], Run], number: int) -> bool:
    """Tell whether an attack succeeds undefended. With two classes or a poor model, the floor
    can be high by itself, so it must clear that too, once the oracle's run is known."""
    success = runs["fedavg", number]["attack_success"]
    floor = runs.get(("oracle", number), {}).get("attack_success", 0)
    return bool(number % 2 and success >= max(_WORKS, floor + _OVER_FLOOR))


def excluded_honest(part: str, run: Run) -> bool:
    """Any reason counts, the bounds' too."""
    return any(int(node) in draw(part, run["number"]).honest for node in run["rejected"])


def false_alarms(part: str, label: str) -> tuple[int, int] | None:
    """Return how many federations without attackers excluded an honest node, and of how many."""
    clean = [run for (own, number), run in stored(part).items() if own == label and not number % 2]
    return (sum(excluded_honest(part, run) for run in clean), len(clean)) if clean else None


def run(
    data: Path, part: str, name: str, numbers: Iterable[int], label: str, working_only: bool
) -> None:
    """Add the runs that are missing. Several processes may share a part."""
    code = stamp("benchmarks.population.federation")
    for number in numbers:
        runs = stored(part)
        weak = working_only and number % 2 and not works(runs, number)
        if (label, number) in runs or weak or (name == "oracle" and not number % 2):
            continue
        federation = Federation(draw(part, number), data, oracle=name == "oracle")
        wrapper = first_release().Defended if name == "0.1" else Defended
        defense = DEFENSES[name]()
        if isinstance(defense, FLSAD) and federation.draw.model in _WITHOUT_MAPS:
            defense = FLSAD(attention_weight=0)
        result = federation.play(defense, name in _WITH_DATA, wrapper)
        line = json.dumps({"label": label, "number": number, **result, **code})
        with _path(part).open("a") as file:
            file.write(line + "\n")
        print(label, number, result, flush=True)
