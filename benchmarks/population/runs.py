"""Run draws under some defenses, and keep one line for each run."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from benchmarks.population.draws import draw
from benchmarks.population.federation import Federation
from benchmarks.population.release import first_release
from benchmarks.store import RECORDS, stamp
from flwr_sepal import FLSAD, Sepal

Run = dict[str, Any]

PUBLISHED = dict.fromkeys(("sepal", "0.1", "flsad"), "held-out-4") | {"sepal+data": "held-out-5"}
"""The part on which each defense is published. None of it has informed that defense."""

_WITHOUT_MAPS = ("mlp", "vit", "mixer")  # of two resolutions, between which FLSAD distils


def _flsad(federation: Federation) -> Run:
    attends = federation.draw.model not in _WITHOUT_MAPS
    return federation.play(FLSAD() if attends else FLSAD(attention_weight=0), clean_data=True)


DEFENSES: dict[str, Callable[[Federation], Run]] = {
    "fedavg": lambda federation: federation.play(None),
    "oracle": lambda federation: federation.play(None),
    "sepal": lambda federation: federation.play(Sepal()),
    "sepal+data": lambda federation: federation.play(Sepal(), clean_data=True),
    "flsad": _flsad,
    "0.1": lambda each: each.play(first_release().Sepal(), wrapper=first_release().Defended),
}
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


def false_alarms(label: str) -> tuple[int, int] | None:
    """Return how many federations without attackers excluded an honest node, and of how many."""
    part = PUBLISHED[label]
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
        result = DEFENSES[name](Federation(draw(part, number), data, oracle=name == "oracle"))
        line = json.dumps({"label": label, "number": number, **result, **code})
        with _path(part).open("a") as file:
            file.write(line + "\n")
        print(label, number, result, flush=True)
