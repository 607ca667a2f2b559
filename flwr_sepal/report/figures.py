"""A report's figures. Each function returns None where there is nothing to draw."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from flwr_sepal.report.charts import (
    BLUE,
    GREY,
    MARKS,
    NARROW,
    RED,
    Chart,
    label,
    legend,
    panel,
    scatter,
    styled,
    whole_numbers,
)
from flwr_sepal.report.nodes import reading
from flwr_sepal.report.story import Story
from flwr_sepal.store.folder import Row

_CURVES = {
    "main_accuracy": ("Accuracy on clean images (MA), %", BLUE),
    "attack_success_rate": ("Attack success (ASR), %", RED),
}
_LABELLED_NODES, _COLOURS, _MARKED_ROUNDS, _NUMBERED_CELLS = 60, 10, 40, 1000

_SCORE_NAMES = {"novelties": "Novelty", "trigger-sizes": "Anomaly index"}
"""SuDA's score, by the evidence that comes with it."""


def _key(colour: str, marker: str) -> Line2D:
    """A mark for a legend, which stays legible however small those in the plot are."""
    return Line2D([], [], color=colour, marker=marker, linestyle="")


@styled
def curves(runs: Mapping[str, Sequence[Row]], measure: str) -> Chart:
    (figure, axes), (title, colour), lines = panel(2.3), _CURVES[measure], {}
    for number, (name, rows) in enumerate(runs.items()):
        (lines[name],) = axes.plot(
            [row["round"] for row in rows],
            [row[measure] for row in rows],
            color=colour if len(runs) == 1 else f"C{number % _COLOURS}",
            linestyle=("-", "--", ":")[number // _COLOURS % 3],
            marker=".",
            markevery=None if len(rows) <= _MARKED_ROUNDS else [-1],
        )
    axes.set(title=title, ylim=(-4, 104))
    axes.grid(alpha=0.25)
    whole_numbers(axes)
    if len(runs) > 1:
        legend(figure, lines, 1)
        return Chart(figure, f"{title} by round, for each run. The table has the last values.")
    (rows,) = runs.values()
    first, last, peak = rows[0], rows[-1], max(rows, key=lambda row: row[measure])
    told = (f"{row[measure]:.1f} in round {row['round']}" for row in (first, peak, last))
    return Chart(figure, "{} by round: first {}, highest {}, last {}.".format(title, *told))


@styled
def verdict_map(story: Story, width: float) -> Chart | None:
    if not story.nodes:
        return None
    places = {each.node: place for place, each in enumerate(story.nodes)}
    height = 0.14 * min(len(places), _LABELLED_NODES)
    figure, axes = panel(height + 0.7, width)
    side = max(1.5, min(7, 60 * height / len(places), 55 * width / len(story.rows)))
    for kind in reversed(story.kinds):
        points = [(v["round"], places[v["node"]]) for v in story.verdicts if v["kind"] == kind]
        size = side if kind == "accepted" else max(side, 4)  # a single one must not get lost
        scatter(axes, points, s=size**2, color=MARKS[kind][0], marker=MARKS[kind][1])
    marks: dict[str, Any] = {kind: _key(*MARKS[kind]) for kind in story.kinds}
    if attackers := sum(node.role == "attacker" for node in story.nodes):
        marks["true attackers"] = axes.axhspan(-0.5, attackers - 0.5, color=RED, alpha=0.1, lw=0)
    ticks = story.nodes[:: math.ceil(len(places) / _LABELLED_NODES)]
    ids = (text if len(text := str(each.node)) < 8 else f"…{text[-5:]}" for each in ticks)
    names = [label(story.names.get(e.node, id_), 14) for e, id_ in zip(ticks, ids, strict=True)]
    axes.set_yticks([places[each.node] for each in ticks], names, fontsize=8.5)
    axes.set(ylabel="node", ylim=(len(places) - 0.2, -0.8))
    whole_numbers(axes)
    legend(figure, marks, int(width / 1.5))
    return Chart(figure, "Each node's verdict in each round, as in the table by round.")


@styled
def scores(story: Story, node: int | None = None, measure: str = "score") -> Chart | None:
    """Plot a measure of each update. Given a node, set it apart, and say nothing of the rest."""
    points = [
        (v, (v["round"], y)) for v in story.verdicts if (y := reading(v, measure)) is not None
    ]
    own = [(verdict, point) for verdict, point in points if node in (None, verdict["node"])]
    if not own:
        return None
    (figure, axes), marks = panel(2.5), {}
    if others := [point for verdict, point in points if node not in (None, verdict["node"])]:
        scatter(axes, sorted(others), s=30, color=GREY, marker=".")
        marks["other sites"] = _key(GREY, ".")
    for kind in reversed(story.kinds):
        if shown := [point for verdict, point in own if verdict["kind"] == kind]:
            colour, marker = (BLUE, "o") if kind == "accepted" and others else MARKS[kind]
            scatter(axes, shown, s=30 if marker == "." else 14, color=colour, marker=marker)
            marks[kind if node is None else f"this site: {kind}"] = _key(colour, marker)
    limits = {v["round"]: y for v, _ in own if (y := reading(v, "threshold")) is not None}
    if limits and measure == "score":
        style = {"color": "black", "lw": 1, "ls": "--", "marker": "_" * (len(limits) == 1)}
        (marks["threshold"],) = axes.plot(list(limits), list(limits.values()), **style)
    evidence = {key for verdict, _ in own for key in verdict["evidence"]}
    named = (name for key, name in _SCORE_NAMES.items() if key in evidence)
    axes.set_title(title := f"{next(named, measure.capitalize())} of each update")
    whole_numbers(axes)
    legend(figure, marks, 2)
    return Chart(figure, f"{title}, by round. The table by round has the values.")


@styled
def trigger_sizes(story: Story) -> Chart | None:
    """Plot the sizes of the triggers that SuDA recovered."""
    sized = [verdict for verdict in story.verdicts if "trigger-sizes" in verdict["evidence"]]
    if not sized:
        return None
    (figure, axes), marks = panel(2.5), {}
    for kind in reversed(story.kinds):
        if points := [
            (target + 0.15 - 0.3 * verdict["accepted"], size)
            for verdict in sized
            if verdict["kind"] == kind
            for target, size in enumerate(verdict["evidence"]["trigger-sizes"])
        ]:
            colour, marker = MARKS[kind]
            scatter(axes, points, s=30 if marker == "." else 14, color=colour, marker=marker)
            marks[kind] = _key(colour, marker)
    axes.set_title(title := "Smallest trigger for each class, in pixels")
    whole_numbers(axes, "class")
    legend(figure, marks, 2)
    return Chart(figure, f"{title}, for each update.")


@styled
def features(story: Story) -> Chart | None:
    if not (kinds := story.exhibits.features):
        return None
    (figure, axes), marks = panel(3.2), {}
    for kind, rows in kinds.items():
        marker = {"surrogate": "^", "triggered": "X"}.get(kind, "o")
        colours = [f"C{target % _COLOURS}" for *_, target in rows]
        scatter(axes, [row[:2] for row in rows], s=22, color=colours, marker=marker, alpha=0.8)
        marks[kind] = _key("#444", marker)
    classes = sorted({target for rows in kinds.values() for *_, target in rows})
    for colour in sorted({target % _COLOURS for target in classes}):
        first, *more = (target for target in classes if target % _COLOURS == colour)
        name = f"classes {first}, {more[0]}{', …' * bool(more[1:])}" if more else story.aim(first)
        marks[name] = _key(f"C{colour}", "s")
    axes.set_axis_off()
    legend(figure, marks, 2)
    return Chart(figure, f"A t-SNE of the features of {', '.join(kinds)} images, by true class.")


@styled
def attention(story: Story) -> Chart | None:
    if not (shown := story.exhibits.attention):
        return None
    stages = len(shown.before)
    figure = Figure((NARROW, 0.4 + 2 * min(1.5, 3.4 / stages)), layout="constrained")
    panels = figure.subplots(2, stages, squeeze=False)
    for number, maps in enumerate(zip(shown.before, shown.after, strict=True)):
        for axes, values in zip(panels[:, number], maps, strict=True):
            axes.imshow(values, cmap="magma", vmin=0, vmax=np.max(maps), interpolation="none")
            axes.set(xticks=[], yticks=[])
        panels[0, number].set_title(f"stage {number + 1}")
    panels[0, 0].set_ylabel("before")
    panels[1, 0].set_ylabel("after")
    return Chart(figure, "Each stage's attention map, before and after the repair.")


@styled
def heat_map(
    cells: Mapping[tuple[str, str], float], title: str, high_is_good: bool
) -> Chart | None:
    """Draw percentages that are given by row and column."""
    if not cells:
        return None
    rows, columns = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))
    values = np.array([[cells.get((row, column), np.nan) for column in columns] for row in rows])
    figure = Figure((min(60, 0.55 * len(columns)), min(100, 0.3 * len(rows))))
    axes = figure.add_axes((0, 0, 1, 1))  # saving makes room for the labels
    colours = "GnBu" if high_is_good else "OrRd"
    axes.imshow(values, cmap=colours, vmin=0, vmax=100, aspect="auto", interpolation="none")
    for (row, column), value in np.ndenumerate(values) if len(cells) <= _NUMBERED_CELLS else ():
        text = "\N{EN DASH}" if np.isnan(value) else f"{value:.1f}"
        axes.text(
            column, row, text, ha="center", va="center", color="white" if value > 62 else "black"
        )
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.set_yticks(range(len(rows)), list(map(label, rows)))
    slanted: Any = {"rotation": 40, "ha": "left", "rotation_mode": "anchor"}
    axes.set_xticks(range(len(columns)), [label(name, 24) for name in columns], **slanted)
    axes.spines[:].set_visible(False)
    return Chart(figure, f"{title}, by defense and scenario. The table of runs has the values.")
