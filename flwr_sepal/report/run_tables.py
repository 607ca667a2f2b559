"""A run's tables, which hold the exact values behind its figures."""

from collections import Counter
from collections.abc import Iterable, Iterator

from flwr_sepal.report.nodes import reading
from flwr_sepal.report.story import Story
from flwr_sepal.report.table import Table
from flwr_sepal.report.wording import ranges, span
from flwr_sepal.store.folder import Row

_ROLES = {"attacker": "times, attacking", "dormant": "times, lying low", "honest": "times, honest"}
_LISTED_NODES = 30


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.3g}"


def outcomes(story: Story) -> Table:
    counts = Counter((verdict["kind"], verdict.get("role", "")) for verdict in story.verdicts)
    roles = [role for role in _ROLES if any(role == each for _, each in counts)]
    rows = [
        [
            kind,
            str(sum(kind in node.kinds for node in story.nodes)),
            *(str(counts[kind, role]) for role in roles or [""]),
        ]
        for kind in story.kinds
    ]
    header = ["verdict", "nodes", *([_ROLES[role] for role in roles] or ["times"])]
    return Table("Nodes with each verdict at least once, and how often it was given.", header, rows)


def by_round(story: Story) -> Table:
    caption = "Each round's model and verdicts. Verdicts other than acceptance list their nodes."
    return Table.of(caption, [dict(_round_cells(story, row)) for row in story.rows])


def _round_cells(story: Story, row: Row) -> Iterator[tuple[str, str]]:
    yield "round", str(row["round"])
    if story.settings:
        yield "MA, %", f"{row['main_accuracy']:.2f}"
        yield "ASR, %", f"{row['attack_success_rate']:.2f}"
    yield "mode", row.get("mode", "") if story.watched else ""
    verdicts = row["verdicts"]
    yield "used", f"{sum(verdict['accepted'] for verdict in verdicts)} of {len(verdicts)}"
    for kind in [kind for kind in story.kinds if kind != "accepted"]:
        yield kind, story.listed((v["node"] for v in verdicts if v["kind"] == kind), _LISTED_NODES)
    for name, accepted in (("scores, used", True), ("scores, left out", False)):
        yield name, _extremes((v for v in verdicts if v["accepted"] == accepted), "score")
    yield "threshold", _extremes(verdicts, "threshold")
    yield "model", "" if row["model"] == "not examined" else row["model"]
    yield "after aggregation", "; ".join(_repairs(story, row))


def _extremes(verdicts: Iterable[Row], measure: str) -> str:
    values = sorted(value for v in verdicts if (value := reading(v, measure)) is not None)
    return " to ".join(dict.fromkeys(map(number, values[:1] + values[-1:])))


def _repairs(story: Story, row: Row) -> Iterator[str]:
    if not row["aggregated"]:
        yield "nothing aggregated"
    if aims := dict.fromkeys(story.aim(each["target"]) for each in row["removed"]):
        yield f"repaired against {', '.join(aims)}"
    elif row["repaired"]:
        yield "changed by the defense"
    for key, value in row["repair"].items():
        if value and not isinstance(value, list):
            yield f"{key.replace('-', ' ')}: {number(value) if isinstance(value, float) else value}"
        elif value and all(isinstance(each, int) for each in value):
            yield f"{key.replace('-', ' ')}: {ranges(value)}"


def orders(story: Story) -> Table:
    rows = [[story.who(o["node"]), o["verb"], str(o["after"]), o["time"]] for o in story.orders()]
    return Table("The operator's orders.", ["node", "order", "after round", "time"], rows)


def timing(story: Story) -> Table:
    rows = [[stage, f"{seconds:.2f}"] for stage, seconds in story.seconds().items()]
    rounds = span(story.rows[0]["round"], story.rows[-1]["round"])
    return Table(f"Time spent in rounds {rounds}.", ["stage", "seconds"], rows)
