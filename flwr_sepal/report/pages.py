"""Write the reports of runs and sweeps."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import jinja2

from flwr_sepal.errors import SetupError
from flwr_sepal.report import figures, run_tables
from flwr_sepal.report.charts import NARROW, WIDE
from flwr_sepal.report.overview import comparison_page, sweep_page
from flwr_sepal.report.page import Page
from flwr_sepal.report.results import Results
from flwr_sepal.report.site import site_page
from flwr_sepal.report.status import Status
from flwr_sepal.report.story import Story
from flwr_sepal.store.folder import SCORED_ROUNDS, RunFolder

MOST_COMPARED = 100


def run_page(story: Story) -> Page:
    tables = {
        "verdicts": run_tables.outcomes(story),
        "rounds": run_tables.by_round(story),
        "time": run_tables.timing(story),
    }
    charts = {
        "verdicts": figures.verdict_map(story, WIDE),
        "verdicts-narrow": figures.verdict_map(story, NARROW),
        "scores": figures.scores(story),
        "trigger-sizes": figures.trigger_sizes(story),
        "features": figures.features(story),
        "attention": figures.attention(story),
    }
    if story.orders():
        tables["orders"] = run_tables.orders(story)
    if story.settings:
        charts["accuracy"] = figures.curves({"": story.rows}, "main_accuracy")
        charts["success"] = figures.curves({"": story.rows}, "attack_success_rate")
    values = {"story": story, "status": Status(story), "averaged": len(story.rows[-SCORED_ROUNDS:])}
    return Page(story.name, "run.html", tables, charts, values)


def write_reports(
    paths: Sequence[Path],
    out: Path | None = None,
    *,
    node: str | None = None,
    export: Path | None = None,
) -> list[Path]:
    """Rebuild each run's report, and compare them if there are several. With `out`, write that
    one page only, and with `node` the page for that node. `export` is a folder for the last page's
    tables and figures. Returns the files that were written."""
    if len(paths) > MOST_COMPARED:
        raise SetupError(f"{len(paths)} runs are too many to compare; give at most {MOST_COMPARED}")
    if node is not None and len(paths) > 1:
        raise SetupError("a node's page is of one run; give one folder")
    folders, stories, written = [RunFolder(path.resolve()) for path in paths], [], []
    for folder in folders:
        with _reading(folder.path):
            stories.append(story := Story.read(folder))
            if node is not None:
                page = site_page(story, node)
                return page.write(out or folder.path / f"{page.name}.html", export)
            if len(folders) == 1:
                return run_page(story).write(out or folder.report_path, export)
            if not story.settings:
                raise SetupError(f"{folder.path} is no experiment's folder; report on it alone")
            written += [] if out else run_page(story).write(folder.report_path)
    names = Counter(story.name for story in stories)
    distinct = [
        story if names[story.name] == 1 else replace(story, name=str(path))
        for story, path in zip(stories, paths, strict=True)
    ]
    with _reading("one of these folders"):
        page = comparison_page(distinct, [folder.report_path for folder in folders])
        return written + page.write(out or Path("comparison.html"), export)


def write_sweep(results: Results, path: Path, *, export: Path | None = None) -> list[Path]:
    return sweep_page(results).write(path, export)


@contextmanager
def _reading(place: object) -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except (LookupError, TypeError, ValueError, jinja2.UndefinedError) as error:
        raise SetupError(f"the records in {place} are damaged: {error!r}") from error
