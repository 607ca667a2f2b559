"""A table of text, and its spelling in Markdown and LaTeX, where that text stays text."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "#$%&_{}"}
    | {sign: f"{{{sign}}}" for sign in "[]*"}  # after a line break, these would be its options
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
    }
)
_ROWS_A_PAGE, _WIDEST_CELL = 40, 30


def one_line(text: object) -> str:
    """Replace line breaks and other control characters with spaces."""
    return " ".join("".join(c if c.isprintable() else " " for c in str(text)).split())


def _inline_markdown(text: str) -> str:
    return re.sub(r"([\\`*_|<>\[\]&~$])", r"\\\1", one_line(text))


def markdown_paragraph(text: str) -> str:
    """Also keep the start of the line from being read as a heading, a rule or a list."""
    return re.sub(r"^(\d+(?=[.)])|(?=[#+=-]))", r"\1\\", _inline_markdown(text))


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(_inline_markdown, cells))} |\n"

    return line(header) + "|---" * len(header) + "|\n" + "".join(map(line, rows))


@dataclass(frozen=True)
class Table:
    """The first `labels` cells of a row name it. `links` are the pages that rows lead to."""

    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int = 1
    links: Sequence[Path | None] = ()

    @classmethod
    def of(cls, caption: str, rows: Sequence[Mapping[str, str]]) -> Self:
        """Take cells by their column's name, and leave out the columns that are empty."""
        header = [name for name in rows[0] if any(row[name] for row in rows)]
        return cls(caption, header, [[row[name] for name in header] for row in rows])

    def markdown(self) -> str:
        return markdown_table(self.header, self.rows)

    def latex(self) -> str:
        """Return a `tabular`, or a `longtable` if the rows are more than a page holds."""

        def line(cells: Sequence[str]) -> str:
            return " & ".join(one_line(cell).translate(_LATEX) for cell in cells) + r" \\"

        long = len(self.rows) > _ROWS_A_PAGE
        kind = "longtable" if long else "tabular"
        columns = "".join(
            "p{4cm}" if max(map(len, cells)) > _WIDEST_CELL else "l" if at < self.labels else "r"
            for at, cells in enumerate(zip(self.header, *self.rows, strict=True))
        )
        lines = [f"% {one_line(self.caption)}", f"\\begin{{{kind}}}{{{columns}}}", r"\hline"]
        lines += [line(self.header), r"\hline" + r" \endhead" * long, *map(line, self.rows)]
        return "\n".join([*lines, r"\hline", f"\\end{{{kind}}}", ""])
