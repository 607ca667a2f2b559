"""A self-contained HTML page, whose tables and figures can also be written as files."""

import base64
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2

from flwr_sepal.errors import SetupError
from flwr_sepal.report import wording
from flwr_sepal.report.charts import Chart
from flwr_sepal.report.nodes import KINDS
from flwr_sepal.report.table import Table
from flwr_sepal.store.files import FORMAT_VERSION, write_whole


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    environment.globals |= {"format_version": FORMAT_VERSION, "KINDS": KINDS, "wording": wording}
    return environment


@dataclass(frozen=True)
class Page:
    """`name` starts the names of exported files. The template gets `values`, and both mappings."""

    name: str
    template: str
    tables: Mapping[str, Table]
    charts: Mapping[str, Chart | None]
    values: Mapping[str, Any] = field(default_factory=dict)

    def write(self, path: Path, export: Path | None = None) -> list[Path]:
        """Write the page, and into `export` LaTeX, PDF and SVG files. Return their paths."""
        if path.suffix.lower() not in (".html", ".htm"):
            raise SetupError(f"{path} must end in .html")

        def address(other: Path) -> str:
            return quote(
                os.fsencode(Path(os.path.relpath(other, path.resolve().parent)).as_posix())
            )

        parts = {"tables": self.tables, "charts": self.charts, "address": address}
        text = _templates().get_template(self.template).render(self.values, **parts)
        files = {path: text.encode(errors="replace")} | (self._exported(export) if export else {})
        for file, content in files.items():
            file.parent.mkdir(parents=True, exist_ok=True)
            write_whole(file, content)
        return list(files)

    def _exported(self, folder: Path) -> dict[Path, bytes]:
        stem = re.sub(r"[^\w+-]", "-", self.name)  # as LaTeX takes it
        files = {f"{name}.tex": table.latex().encode() for name, table in self.tables.items()}
        for name, chart in self.charts.items():
            if chart:
                files |= {f"{name}.pdf": chart.image("pdf"), f"{name}.svg": chart.image("svg")}
        return {folder / f"{stem}-{name}": content for name, content in files.items()}
