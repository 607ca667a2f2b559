"""The numbers of a run's summary, as tables name and spell them."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from flwr_sepal.store.folder import SCORED_ROUNDS, Row

WORKING_ATTACK = 50
"""From this ASR on, a model has the backdoor."""

MEANS_ARE = (
    f"MA, ASR and ACC are means of a run's last {SCORED_ROUNDS} rounds, unless called final."
)

Column = Literal[
    "MA",
    "ASR",
    "ACC",
    "attackers rejected",
    "honest rejected",
    "server seconds",
    "client seconds",
    "seconds a round",
    "final MA",
    "final ASR",
]


@dataclass(frozen=True)
class Measure:
    field: str
    unit: str = ", %"
    high_is_good: bool = False

    def worst(self, values: Sequence[float]) -> float:
        return min(values) if self.high_is_good else max(values)

    def spell(self, values: Sequence[float]) -> str:
        """A mean hides one failure among several runs, so the worst is given too."""
        worst = f" (worst {self.worst(values):.1f})" if len(set(values)) > 1 else ""
        return mean_and_spread(values) + worst


MEASURES: dict[Column, Measure] = {
    "MA": Measure("main_accuracy", high_is_good=True),
    "ASR": Measure("attack_success_rate"),
    "ACC": Measure("total_accuracy", high_is_good=True),
    "attackers rejected": Measure("attackers_rejected", high_is_good=True),
    "honest rejected": Measure("honest_rejected"),
    "server seconds": Measure("defense_seconds", unit=""),
    "client seconds": Measure("client_seconds", unit=""),
    "seconds a round": Measure("round_seconds", unit=""),
    "final MA": Measure("final_main_accuracy", high_is_good=True),
    "final ASR": Measure("final_attack_success_rate"),
}


def column(runs: Mapping[int, Row], name: Column) -> list[float]:
    """Return a measure of those runs that have it. Release 0.1 stored no final scores."""
    field = MEASURES[name].field
    return [summary[field] for summary in runs.values() if field in summary]


def mean_and_spread(values: Sequence[float]) -> str:
    """Format the mean, with the sample standard deviation if there are several values."""
    if not values:
        return "not run"
    spread = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.1f}{spread}"
