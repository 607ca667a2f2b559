"""Put stories and figures into self-contained HTML pages."""

import base64
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from flwr_sepal.errors import SetupError
from flwr_sepal.report import figures
from flwr_sepal.report.results import Results
from flwr_sepal.report.story import Story
from flwr_sepal.store.files import FORMAT_VERSION, write_whole
from flwr_sepal.store.folder import Row, RunFolder

MOST_COMPARED = 100
_LISTED_NODES = 200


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
    return environment


def _write(path: Path, template: str, **values: Any) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise SetupError(f"{path} must end in .html")
    page = _templates().get_template(template).render(values, format_version=FORMAT_VERSION)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, page.encode(errors="replace"))


def write_story(story: Story, path: Path) -> None:
    plots = figures.verdict_map, figures.scores, figures.features, figures.attention, figures.timing
    drawn = {plot.__name__: plot(story) for plot in plots}
    drawn["curves"] = figures.curves({"": story.rows}) if story.settings else None
    rejected = sorted((n for n in story.nodes if n.rejections), key=lambda n: -len(n.rejections))
    _write(
        path,
        "run.html",
        story=story,
        figures=drawn,
        rejected=rejected[:_LISTED_NODES],
        unlisted=len(rejected) - _LISTED_NODES,
    )


def write_reports(paths: Sequence[Path], out: Path | None = None) -> list[Path]:
    """Rebuild each run's report, and compare them if there are several. With `out`, write that
    one page only. Returns the pages."""
    if len(paths) > MOST_COMPARED:
        raise SetupError(f"{len(paths)} runs are too many to compare; give at most {MOST_COMPARED}")
    folders, stories, pages = [RunFolder(path.resolve()) for path in paths], [], []
    for folder in folders:
        try:
            stories.append(Story.read(folder))
            if len(folders) == 1 or not out:
                pages.append(out or folder.report_path)
                write_story(stories[-1], pages[-1])
        except SetupError:
            raise
        except (LookupError, TypeError, ValueError, jinja2.UndefinedError) as error:
            raise SetupError(f"the records in {folder.path} are damaged: {error!r}") from error
    if len(stories) > 1:
        pages.append(out or Path("comparison.html"))
        names = Counter(story.name for story in stories)
        _write_comparison(
            [
                s if names[s.name] == 1 else replace(s, name=str(p))
                for s, p in zip(stories, paths, strict=True)
            ],
            pages[-1],
        )
    return pages


def _heat_maps(runs: Iterable[tuple[str, str, Row]]) -> dict[str, bytes | None]:
    """Average summaries that are given with their defense and their scenario."""
    cells = defaultdict(list)
    for defense, scenario, summary in runs:
        cells[scenario, defense].append(summary)
    return {
        name: figures.heat_map(
            {place: statistics.fmean(run[key] for run in own) for place, own in cells.items()},
            name == "success",
        )
        for name, key in (("success", "attack_success_rate"), ("accuracy", "main_accuracy"))
    }


def _write_comparison(stories: Sequence[Story], path: Path) -> None:
    runs = [(story, story.settings or {}, story.summary or {}) for story in stories]
    differing = [
        key for key, value in runs[0][1].items() if any(s[key] != value for _, s, _ in runs)
    ]
    differing = [
        key for key in differing if key.removesuffix("-options") not in set(differing) - {key}
    ]
    others = [key for key in differing if key not in ("defense", "attack", "seed")]
    drawn = _heat_maps(
        (
            story.defense,
            ", ".join([settings["attack"], *(f"{k}={settings[k]}" for k in others)]),
            summary,
        )
        for story, settings, summary in runs
    )
    drawn["curves"] = figures.curves({story.name: story.rows for story in stories})
    _write(path, "comparison.html", stories=stories, differing=differing, figures=drawn)


def write_sweep(results: Results, path: Path) -> None:
    runs = [
        (
            run.labels.get("defense", summary["settings"]["defense"]),
            ", ".join(v for k, v in run.labels.items() if k != "defense")
            or summary["settings"]["attack"],
            summary,
        )
        for run in results.runs
        if (summary := run.summary)
    ]
    _write(path, "sweep.html", results=results, figures=_heat_maps(runs))
