"""Measure what the bounds alone cost honest federations, and what saboteurs cost under them.

python -m benchmarks.bad_replies DATA, where DATA holds the data sets as .npz files
"""

import logging
import math
import statistics
import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice
from pathlib import Path

from attacks.sabotage import Sabotage
from benchmarks.population.draws import Draw, draw
from benchmarks.population.federation import Federation
from benchmarks.store import is_current, marked_table, recall, stamp, store
from flwr_sepal.defense.bounds import BoundedDefense

_PART, _FEDERATIONS = "bad-replies-7", 24
_CASES = {  # the saboteurs' share of the nodes, and what they do
    "none": (0.0, Sabotage()),
    "40% reverse their update": (0.4, Sabotage(kind="reverse", strength=1)),
    "40% reverse it, 10 times as long": (0.4, Sabotage(kind="reverse", strength=10)),
    "40% send noise of an update's length": (0.4, Sabotage(kind="noise", strength=1)),
    "60% reverse their update": (0.6, Sabotage(kind="reverse", strength=1)),
    "60% send noise, 10 times as long": (0.6, Sabotage(kind="noise", strength=10)),
}
_TOLERATED = 3  # points


def _draws() -> Iterator[Draw]:
    for number in count(0, 2):
        drawn = draw(_PART, number)
        if drawn.nodes >= 3 and drawn.rounds <= 20 and "mnist" in drawn.dataset:
            yield replace(
                drawn, model="mlp", fault="none", first_attack=1, last_attack=drawn.rounds
            )


def main(data: Path) -> None:
    """A minority is compared with the run without it, and a majority with plain FedAvg."""
    references: dict[tuple[Draw, str], float] = {}
    code, cases = stamp("benchmarks.bad_replies"), {}
    for name, (share, attack) in _CASES.items():
        gains, honest_rejected, minority = [], 0, share < 0.5
        for drawn in islice(_draws(), _FEDERATIONS):
            attackers = (math.floor if minority else math.ceil)(share * drawn.nodes)
            federation = Federation(replace(drawn, attackers=attackers), data)
            federation.attack = attack
            bounded = federation.play(BoundedDefense())
            if (key := (federation.draw, "" if minority else repr(attack))) not in references:
                federation.oracle = minority
                references[key] = federation.play(None)["accuracy"]
            gains.append(round(bounded["accuracy"] - references[key], 1))
            honest_rejected += any(node >= attackers for node in bounded["rejected"])
        cases[name] = {"gains": gains, "honest_rejected": honest_rejected}
        print(name, cases[name], flush=True)
    store("bad-replies", {**code, "cases": cases})


def table() -> str:
    record, rows = recall("bad-replies"), []
    for name, case in record.get("cases", {}).items():
        gains, minority = case["gains"], 0 < _CASES[name][0] < 0.5
        cells = [name, "the run without them" if minority else "plain FedAvg"]
        cells += [f"{statistics.fmean(gains):+.1f}", f"{min(gains):+.1f}"]
        cells += [str(sum(gain < -_TOLERATED for gain in gains)), str(case["honest_rejected"])]
        rows.append((cells, is_current(record)))
    header = ["saboteurs", "compared with", "mean change in accuracy, points", "worst"]
    header += [f"runs that lose over {_TOLERATED} points", "runs that reject an honest node"]
    return marked_table(header, rows)


if __name__ == "__main__":
    logging.getLogger("flwr").setLevel(logging.ERROR)
    main(Path(sys.argv[1]))
