"""The population's tables: rates with 95% Wilson intervals, from the stored runs."""

from collections.abc import Callable, Sequence
from statistics import fmean

from scipy.stats import binomtest

from benchmarks.population import fit
from benchmarks.population.draws import UNSEEN_MODELS, UNSEEN_TRIGGERS, Draw, draw
from benchmarks.population.runs import PUBLISHED, Run, excluded_honest, stored, works
from benchmarks.store import is_current, marked_table
from flwr_sepal.methods.sepal.scorer import shipped
from flwr_sepal.report.table import markdown_table

LABELS = {
    "sepal": "sepal",
    "sepal+data": "sepal, 100 clean images",
    "0.1": "release 0.1",
    "flsad": "flsad, 100 clean images",
}
_OWN_TRIGGER = ("iba", "edge-case")
_PATCHES = ("square", "noise", "pixel-block", "cross", "stripe", "moving-patch")
_KINDS: dict[str, Callable[[Draw], bool]] = {
    "2 classes": lambda d: d.classes == 2,
    "10 or 100 classes": lambda d: d.classes > 2,
    "up to 10 nodes": lambda d: d.nodes <= 10,
    "more nodes": lambda d: d.nodes > 10,
    "one attacker": lambda d: d.attackers == 1,
    "most nodes attack": lambda d: 2 * d.attackers > d.nodes,
    "a patch": lambda d: d.trigger in _PATCHES and d.attack not in _OWN_TRIGGER,
    "any other trigger": lambda d: d.trigger not in _PATCHES or d.attack in _OWN_TRIGGER,
    "a model that calibration never saw": lambda d: d.model in UNSEEN_MODELS,
    "a trigger that it never saw": lambda d: d.trigger in UNSEEN_TRIGGERS,
}


def rate(outcomes: Sequence[bool]) -> str:
    if not outcomes:
        return "not run"
    hits, count = sum(outcomes), len(outcomes)
    low, high = binomtest(hits, count).proportion_ci(method="wilson")
    return f"{hits} of {count}: {hits / count:.0%} ({100 * low:.0f} to {100 * high:.0f})"


def thresholds() -> str:
    fitted = shipped()
    steps = [
        ("followed", fitted.follow, f"{fit.FOLLOWING:.0%} of their leads"),
        ("a first sighting", fitted.repeat, f"{fit.REPEATING:.0%} of them"),
        ("suspected", fitted.suspect, f"{fit.SUSPECTING:.0%} of them"),
        ("excluded", fitted.exclude, f"{fit.EXCLUDING:.0%} of them"),
    ]
    rows = [[step, f"{level:.2f}", share] for step, level, share in steps]
    margin = f"{fitted.exclude + fitted.two_class_margin:.2f}"
    rows.append(["excluded, with two classes", margin, f"{fit.TWO_CLASS_EXCLUDING:.0%} of those"])
    return markdown_table(["step", "evidence", "reached in clean federations by"], rows)


class Published:
    """A defense's runs on the part that it is published on, beside that part's references."""

    def __init__(self, label: str) -> None:
        self.label, self.part = label, PUBLISHED[label]
        self._all = stored(self.part)
        self._own = [run for (own, _), run in self._all.items() if own == label]
        self.clean = [run for run in self._own if not run["number"] % 2]
        self.attacked = [run for run in self._own if ("oracle", run["number"]) in self._all]
        self.working = [run for run in self.attacked if works(self._all, run["number"])]

    def excess(self, run: Run, measure: str, over: str) -> float:
        return float(run[measure] - self._all[over, run["number"]][measure])

    def held(self, run: Run) -> bool:
        """It ends within 3 points of the floor, and 2 of the oracle's accuracy."""
        near_floor = self.excess(run, "attack_success", "oracle") <= 3
        return near_floor and self.excess(run, "accuracy", "oracle") >= -2

    def no_worse(self, run: Run) -> bool:
        """ASR is at most 5 above FedAvg's, and MA at most 3 below the lower reference's."""
        kept = max(self.excess(run, "accuracy", over) for over in ("fedavg", "oracle")) >= -3
        return kept and self.excess(run, "attack_success", "fedavg") <= 5

    def row(self, *cells: str) -> tuple[list[str], bool]:
        codes = {run["code"]["key"]: run for run in self._own}.values()
        return [LABELS[self.label], *cells], self.label == "0.1" or all(map(is_current, codes))


def without_attackers() -> str:
    rows = []
    for each in map(Published, LABELS):
        if runs := each.clean:
            lost = [-each.excess(run, "accuracy", "fedavg") for run in runs]
            excluded = rate([excluded_honest(each.part, run) for run in runs])
            reported = "" if each.label == "0.1" else rate([r["backdoor_reported"] for r in runs])
            rows.append(each.row(excluded, reported, f"{fmean(lost):.2f}", f"{max(lost):.1f}"))
    header = ["defense", "an honest node excluded", "a backdoor reported"]
    return marked_table([*header, "mean MA lost", "most MA lost"], rows)


def under_attack() -> str:
    rows = [
        each.row(
            rate([each.held(run) for run in runs]),
            f"{fmean(each.excess(run, 'attack_success', 'oracle') for run in runs):.0f}",
            f"{-fmean(each.excess(run, 'accuracy', 'oracle') for run in runs):.1f}",
            rate([each.no_worse(run) for run in each.attacked]),
            rate([excluded_honest(each.part, run) for run in runs]),
        )
        for each in map(Published, LABELS)
        if (runs := each.working)
    ]
    header = ["defense", "held", "mean ASR over the floor", "mean MA under the oracle's"]
    return marked_table([*header, "no worse than undefended", "an honest node excluded"], rows)


def by_kind() -> str:
    def cell(each: Published, belongs: Callable[[Draw], bool]) -> str:
        return rate([each.held(r) for r in each.working if belongs(draw(each.part, r["number"]))])

    columns = list(map(Published, LABELS))
    rows = [[kind, *(cell(each, test) for each in columns)] for kind, test in _KINDS.items()]
    return markdown_table(["held, with", *LABELS.values()], rows)
