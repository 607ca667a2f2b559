"""Print what the bounds alone cost honest federations, and what saboteurs cost under them.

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
from benchmarks.population.draws import CALIBRATION, Draw, draw
from benchmarks.population.federation import Federation
from flwr_sepal.defense.bounds import BoundedDefense

_FEDERATIONS = 12
_CASES = [  # the saboteurs' share of the nodes, and what they do
    (0.0, Sabotage()),
    (0.4, Sabotage(kind="reverse", strength=1)),
    (0.4, Sabotage(kind="reverse", strength=10)),
    (0.4, Sabotage(kind="noise", strength=1)),
    (0.6, Sabotage(kind="reverse", strength=1)),
    (0.6, Sabotage(kind="noise", strength=10)),
]


def _draws() -> Iterator[Draw]:
    for number in count(100, 2):
        drawn = draw(CALIBRATION, number)
        if 3 <= drawn.nodes <= 10 and drawn.rounds <= 20 and "mnist" in drawn.dataset:
            yield replace(
                drawn, model="mlp", fault="none", first_attack=1, last_attack=drawn.rounds
            )


def main(data: Path) -> None:
    """A minority is compared with the run without it, and a majority with plain FedAvg."""
    references: dict[tuple[Draw, str], float] = {}
    for share, attack in _CASES:
        gains, honest_rejected, minority = [], 0, share < 0.5
        for drawn in islice(_draws(), _FEDERATIONS):
            attackers = (math.floor if minority else math.ceil)(share * drawn.nodes)
            federation = Federation(replace(drawn, attackers=attackers), data)
            federation.attack = attack
            bounded = federation.run(BoundedDefense())
            if (key := (federation.draw, "" if minority else repr(attack))) not in references:
                federation.oracle = minority
                references[key] = federation.run(None)["accuracy"]
            gains.append(round(bounded["accuracy"] - references[key], 1))
            honest_rejected += any(node >= attackers for node in bounded["rejected"])
        print(
            f"{share:.0%} {attack.kind} x{attack.strength:g}: "
            f"mean {statistics.fmean(gains):+.1f} of {gains}; "
            f"an honest node was rejected in {honest_rejected}",
            flush=True,
        )


if __name__ == "__main__":
    logging.getLogger("flwr").setLevel(logging.ERROR)
    main(Path(sys.argv[1]))
