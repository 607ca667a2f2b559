"""A report's plots. Each function returns SVG, or None where there is nothing to draw."""

import functools
import io
import math
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from flwr_sepal.report.story import Story
from flwr_sepal.store.folder import Row

_STYLE: Any = {
    "svg.fonttype": "none",  # the browser draws the text, in any script
    "svg.hashsalt": "sepal",
    "text.parse_math": False,
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_BLUE, _RED, _GREY = "#0072b2", "#d55e00", "#c4ccd2"
_REASON_COLOURS = (_RED, "#e69f00", "#cc79a7", "#0072b2", "#009e73", "#000000")
_MANY_MARKS, _LABELLED_NODES, _LONGEST_LABEL = 3000, 60, 90


def _svg(draw: Callable[..., Figure | None]) -> Callable[..., bytes | None]:
    @functools.wraps(draw)
    def drawn(*arguments: Any) -> bytes | None:
        with mpl.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")
            if (figure := draw(*arguments)) is None:
                return None
            file = io.BytesIO()
            crop = None if figure.get_layout_engine() else "tight"
            plain = dict.fromkeys(("Date", "Creator"))
            figure.savefig(file, format="svg", dpi=150, bbox_inches=crop, metadata=plain)
            return file.getvalue()

    return drawn


def _figure(
    height: float, rows: int = 1, columns: int = 1, width: float = 10
) -> tuple[Figure, Any]:
    figure = Figure((width, height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def _label(text: object) -> str:
    """SVG cannot hold control characters."""
    plain = "".join(c if c.isprintable() else " " for c in str(text))
    return plain if len(plain) <= _LONGEST_LABEL else f"{plain[:_LONGEST_LABEL]}…"


def _legend(figure: Figure, marks: Mapping[str, Any], columns: int) -> None:
    figure.legend(marks.values(), map(_label, marks), loc="outside lower center", ncols=columns)


def _by_round(axes: Any) -> None:
    axes.set_xlabel("round")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _scatter(axes: Any, points: Sequence[Sequence[float]], **style: Any) -> Any:
    x, y = np.array(points, dtype=float).reshape(-1, 2).T
    return axes.scatter(x, y, rasterized=len(points) > _MANY_MARKS, **style)


@_svg
def curves(runs: Mapping[str, Sequence[Row]]) -> Figure:
    figure, (panels,) = _figure(2.7 + 0.1 * len(runs), 1, 2)
    titles = {
        "main_accuracy": "Accuracy on clean images (MA), %",
        "attack_success_rate": "Attack success (ASR), %",
    }
    lines = {}
    for axes, (key, title), colour in zip(panels, titles.items(), (_BLUE, _RED), strict=True):
        for number, (name, rows) in enumerate(runs.items()):
            style = {"color": colour if len(runs) == 1 else f"C{number % 10}", "marker": "."}
            style["linestyle"] = ("-", "--", ":")[number // 10 % 3]
            (lines[name],) = axes.plot([r["round"] for r in rows], [r[key] for r in rows], **style)
        axes.set(title=title, ylim=(-3, 103))
        axes.grid(alpha=0.25)
        _by_round(axes)
    if len(runs) > 1:
        _legend(figure, lines, 3)
    return figure


@_svg
def verdict_map(story: Story) -> Figure | None:
    if not story.nodes:
        return None
    places = {each.node: place for place, each in enumerate(story.nodes)}
    reasons = Counter(v["reason"] for v in story.verdicts if not v["accepted"])
    named = [reason for reason, _ in reasons.most_common(len(_REASON_COLOURS) - 1)]
    groups: dict[str, list[tuple[int, int]]] = {"accepted": []}
    groups |= {f"rejected: {reason}": [] for reason in named}
    for verdict in story.verdicts:
        why = verdict["reason"] if verdict["reason"] in named else "another reason"
        group = groups.setdefault("accepted" if verdict["accepted"] else f"rejected: {why}", [])
        group.append((verdict["round"], places[verdict["node"]]))
    height = 0.125 * min(len(places), _LABELLED_NODES)
    figure, ((axes,),) = _figure(height + 1 + 0.22 * len(groups))
    side = max(1.5, min(7, 60 * height / len(places), 550 / len(story.rows)))
    marks = {
        name: _scatter(axes, points, s=side**2, marker="s", linewidths=0, color=colour)
        for (name, points), colour in zip(groups.items(), (_GREY, *_REASON_COLOURS), strict=False)
    }
    if attackers := sum(node.role == "attacker" for node in story.nodes):
        marks["the true attackers"] = axes.axhspan(
            -0.5, attackers - 0.5, color=_RED, alpha=0.08, lw=0
        )
    ticks = story.nodes[:: math.ceil(len(places) / _LABELLED_NODES)]
    names = [name if len(name := str(each.node)) < 8 else f"…{name[-5:]}" for each in ticks]
    axes.set_yticks([places[each.node] for each in ticks], names, fontsize=7.5)
    axes.set(ylabel="node", ylim=(len(places) - 0.2, -0.8))
    _by_round(axes)
    _legend(figure, marks, 1)
    return figure


@_svg
def scores(story: Story) -> Figure | None:
    """Plot each update's score, and under SuDA the trigger sizes that it comes from."""
    scored = [verdict for verdict in story.verdicts if verdict["score"] is not None]
    if not scored:
        return None
    sized = [verdict for verdict in scored if "trigger-sizes" in verdict["evidence"]]
    figure, ((*left, axes),) = _figure(3, 1, 1 + bool(sized))
    marks = {}
    for name, colour, accepted in (("accepted", "#8996a0", True), ("rejected", _RED, False)):
        style = {"s": 12, "color": colour, "alpha": 0.7, "linewidths": 0}
        points = [(v["round"], v["score"]) for v in scored if v["accepted"] == accepted]
        marks[name] = _scatter(axes, points, **style)
        for sizes in left:
            points = [
                (label + 0.15 - 0.3 * accepted, size)
                for verdict in sized
                if verdict["accepted"] == accepted
                for label, size in enumerate(verdict["evidence"]["trigger-sizes"])
            ]
            _scatter(sizes, points, **style)
            sizes.set(title="Smallest trigger for each class, in pixels", xlabel="class")
            sizes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_title("Anomaly index of each update" if sized else "Score of each update")
    _by_round(axes)
    _legend(figure, marks, 2)
    return figure


@_svg
def features(story: Story) -> Figure | None:
    if not story.exhibits.features:
        return None
    figure, ((axes,),) = _figure(4.2)
    marks = {}
    for kind, rows in story.exhibits.features.items():
        style: Any = {"color": [f"C{label % 10}" for *_, label in rows]}
        style |= {"marker": "^", "alpha": 0.6, "linewidths": 0} if kind == "surrogate" else {}
        style |= {"marker": "x", "linewidths": 1.1} if kind == "triggered" else {}
        _scatter(axes, [row[:2] for row in rows], s=22, **style)
        marks[kind] = _scatter(axes, [], **style | {"color": "#444"})
    axes.set_axis_off()
    _legend(figure, marks, 3)
    return figure


@_svg
def attention(story: Story) -> Figure | None:
    if not (shown := story.exhibits.attention):
        return None
    figure, panels = _figure(3.8, 2, len(shown.before), 0.4 + 1.9 * len(shown.before))
    for number, maps in enumerate(zip(shown.before, shown.after, strict=True)):
        for axes, values in zip(panels[:, number], maps, strict=True):
            axes.imshow(values, cmap="magma", vmin=0, vmax=np.max(maps), interpolation="none")
            axes.set(xticks=[], yticks=[])
        panels[0, number].set_title(f"stage {number + 1}")
    panels[0, 0].set_ylabel("before")
    panels[1, 0].set_ylabel("after")
    return figure


@_svg
def timing(story: Story) -> Figure:
    spent = story.seconds()
    figure, ((axes,),) = _figure(0.7 + 0.3 * len(spent))
    colours = [_BLUE if name.startswith("server") else _GREY for name in spent]
    axes.bar_label(
        axes.barh(list(map(_label, spent)), list(spent.values()), color=colours),
        fmt="%.1f s",
        padding=4,
    )
    axes.set(xlabel="seconds, all rounds")
    axes.margins(x=0.08)
    axes.invert_yaxis()
    return figure


@_svg
def heat_map(cells: Mapping[tuple[str, str], float], high_is_bad: bool) -> Figure | None:
    """Draw percentages that are given by row and column."""
    if not cells:
        return None
    rows, columns = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))
    values = np.array([[cells.get((row, column), np.nan) for column in columns] for row in rows])
    figure = Figure((min(60, 0.55 * len(columns)), min(100, 0.3 * len(rows))))
    axes = figure.add_axes((0, 0, 1, 1))  # saving makes room for the labels
    axes.imshow(
        values,
        cmap="OrRd" if high_is_bad else "GnBu",
        vmin=0,
        vmax=100,
        aspect="auto",
        interpolation="none",
    )
    for (row, column), value in np.ndenumerate(values) if len(cells) <= 1000 else ():
        text = "\N{EN DASH}" if np.isnan(value) else f"{value:.1f}"
        axes.text(
            column, row, text, ha="center", va="center", color="white" if value > 62 else "black"
        )
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.set_yticks(range(len(rows)), list(map(_label, rows)))
    axes.set_xticks(
        range(len(columns)),
        list(map(_label, columns)),
        rotation=40,
        ha="left",
        rotation_mode="anchor",
    )
    axes.spines[:].set_visible(False)
    return figure
