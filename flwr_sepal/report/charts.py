"""What all figures share: a size that a phone can show, a description, and the file formats."""

import functools
import io
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from flwr_sepal.report.table import one_line

NARROW, WIDE = 3.8, 9.0
"""Inches. A narrow figure's text is 12 px high on a screen of 390 px, and fits a paper's column."""

BLUE, RED, GREY = "#0072b2", "#d55e00", "#aab4bc"
MARKS = {
    "excluded": (RED, "s"),
    "flagged": (RED, "P"),
    "banned": ("#000000", "*"),
    "suspected": ("#e69f00", "D"),
    "sabotage": ("#000000", "X"),
    "malformed": ("#cc79a7", "^"),
    "idle": ("#009e73", "v"),
    "absent": (BLUE, "o"),
    "accepted": (GREY, "."),
}
"""Each kind of verdict has a shape too, so that colour is never the only sign."""

_STYLE: Any = {
    "svg.fonttype": "none",  # the browser draws the text, in any script
    "svg.hashsalt": "sepal",
    "pdf.fonttype": 42,
    "text.parse_math": False,
    "font.size": 9.5,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.handletextpad": 0.3,
    "legend.columnspacing": 1.0,
}
_MANY_MARKS = 3000


@contextmanager
def _styled() -> Iterator[None]:
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        yield


@dataclass(frozen=True)
class Chart:
    """`description` says what the figure shows, for those who cannot see it."""

    figure: Figure
    description: str

    def image(self, kind: Literal["svg", "pdf"] = "svg") -> bytes:
        file, crop = io.BytesIO(), None if self.figure.get_layout_engine() else "tight"
        undated = dict.fromkeys(("Creator", "Date" if kind == "svg" else "CreationDate"))
        with _styled():
            self.figure.savefig(file, format=kind, dpi=200, bbox_inches=crop, metadata=undated)
        return file.getvalue()


def styled[**Arguments](
    draw: Callable[Arguments, Chart | None],
) -> Callable[Arguments, Chart | None]:
    @functools.wraps(draw)
    def drawn(*arguments: Arguments.args, **options: Arguments.kwargs) -> Chart | None:
        with _styled():
            return draw(*arguments, **options)

    return drawn


def panel(height: float, width: float = NARROW) -> tuple[Figure, Any]:
    figure = Figure((width, height), layout="constrained")
    return figure, figure.subplots()


def label(text: object, longest: int = 90) -> str:
    """Shorten in the middle, since paths and settings differ at their ends."""
    plain, half = one_line(text), longest // 2
    return plain if len(plain) <= longest else f"{plain[:half]}…{plain[-half:]}"


def legend(figure: Figure, marks: Mapping[str, Any], columns: int, **style: Any) -> None:
    """Put a key under the figure, and make room for it."""
    figure.set_figheight(figure.get_figheight() + 0.1 + 0.2 * -(-len(marks) // columns))
    names = [label(name, int(10 * figure.get_figwidth() / columns) + 2) for name in marks]
    figure.legend(marks.values(), names, loc="outside lower center", ncols=columns, **style)


def whole_numbers(axes: Any, name: str = "round") -> None:
    axes.set_xlabel(name)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))


def scatter(axes: Any, points: Sequence[Sequence[float]], **style: Any) -> Any:
    x, y = np.array(points, dtype=float).reshape(-1, 2).T
    return axes.scatter(x, y, rasterized=len(points) > _MANY_MARKS, **{"linewidths": 0} | style)
