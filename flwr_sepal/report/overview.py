"""The pages of several runs: a comparison of folders, and a sweep."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from flwr_sepal.report import figures
from flwr_sepal.report.charts import Chart
from flwr_sepal.report.measures import MEANS_ARE, MEASURES, WORKING_ATTACK, Column
from flwr_sepal.report.page import Page
from flwr_sepal.report.results import Results
from flwr_sepal.report.status import Status
from flwr_sepal.report.story import Story
from flwr_sepal.report.table import Table
from flwr_sepal.report.wording import count, share
from flwr_sepal.store.folder import Row

_FIRST: tuple[Column, ...] = ("final ASR", "final MA")
_THEN: tuple[Column, ...] = ("ASR", "MA", "server seconds")
_MAPS: dict[str, tuple[Column, str]] = {
    "success": ("final ASR", "Attack success of the worst final model, %"),
    "accuracy": ("final MA", "Accuracy of the worst final model, %"),
}


def comparison_page(stories: Sequence[Story], pages: Sequence[Path]) -> Page:
    """`pages` are the runs' own reports."""
    differing = _differing([story.settings or {} for story in stories])
    rows, mapped, columns = [], [], [key for key in differing if key != "rounds"]
    for story in stories:
        settings, summary = story.settings or {}, story.summary or {}
        left_out = [
            share(sum(not verdict["accepted"] for verdict in judged), len(judged))
            for judged in map(story.judged, ("attacker", "honest"))
        ]
        rows.append(
            [
                story.name + " (unfinished)" * story.unfinished,
                *_cells(summary, _FIRST),
                Status(story).conclusion.label,
                *left_out,
                f"{len(story.rows)} of {settings['rounds']}",
                *_cells(summary, _THEN),
                *(str(settings[key]) for key in columns),
            ]
        )
        others = (f"{k}={settings[k]}" for k in differing if k not in ("defense", "attack", "seed"))
        if not story.unfinished:
            mapped.append((story.defense, ", ".join([settings["attack"], *others]), summary))
    header = ["run", *_header(_FIRST), "model", "attackers' updates left out"]
    header += ["honest updates left out", "rounds", *_header(_THEN), *columns]
    caption = f"An unfinished run's final model is its latest. {MEANS_ARE}"
    curves = {story.name: story.rows for story in stories}
    charts = _heat_maps(mapped) | {
        "accuracy-curves": figures.curves(curves, "main_accuracy"),
        "success-curves": figures.curves(curves, "attack_success_rate"),
    }
    backdoored = sum(Status(story).conclusion.level == "bad" for story in stories)
    values = {"stories": stories, "backdoored": backdoored, "maps": _MAPS}
    table = Table(caption, header, rows, links=[page if page.exists() else None for page in pages])
    return Page("comparison", "comparison.html", {"runs": table}, charts, values)


def sweep_page(results: Results) -> Page:
    done = [(run, run.summary) for run in results.runs if run.summary]
    runs = Table(
        f"Each finished run. {MEANS_ARE}",
        [*results.axes, "seed", *_header(_FIRST + _THEN)],
        [[*run.labels.values(), str(run.seed), *_cells(s, _FIRST + _THEN)] for run, s in done],
        len(results.axes) + 1,
        [run.page if run.page and run.page.exists() else None for run, _ in done],
    )
    mapped = [
        (
            run.labels.get("defense", summary["settings"]["defense"]),
            ", ".join(v for k, v in run.labels.items() if k != "defense")
            or summary["settings"]["attack"],
            summary,
        )
        for run, summary in done
    ]
    attacked = [s["final_attack_success_rate"] for _, s in done if s["settings"]["attackers"]]
    headline = (
        f"{sum(success >= WORKING_ATTACK for success in attacked)} of "
        f"{count(len(attacked), 'attacked run')} ended with a backdoor: a final ASR of "
        f"{WORKING_ATTACK}% or more. The highest was {max(attacked):.1f}%."
        if attacked
        else ""
    )
    values = {"results": results, "headline": headline, "maps": _MAPS}
    tables = results.tables() | {"runs": runs}
    return Page(results.name, "sweep.html", tables, _heat_maps(mapped), values)


def _differing(settings: Sequence[Row]) -> list[str]:
    """Options go without saying where the defense, the attack or the trigger itself differs."""
    shared = [key for key in settings[0] if all(key in each for each in settings)]
    keys = [key for key in shared if any(each[key] != settings[0][key] for each in settings)]
    return [key for key in keys if key.removesuffix("-options") not in set(keys) - {key}]


def _header(columns: Iterable[Column]) -> list[str]:
    return [name + MEASURES[name].unit for name in columns]


def _cells(summary: Row, columns: Iterable[Column]) -> list[str]:
    return [f"{summary[MEASURES[name].field]:.1f}" for name in columns]


def _heat_maps(runs: Iterable[tuple[str, str, Row]]) -> dict[str, Chart | None]:
    """Take the worst of the summaries that are given with one defense and one scenario."""
    groups, charts = defaultdict(list), {}
    for defense, scenario, summary in runs:
        groups[scenario, defense].append(summary)
    for name, (column, title) in _MAPS.items():
        measure = MEASURES[column]
        cells = {at: measure.worst([s[measure.field] for s in own]) for at, own in groups.items()}
        charts[name] = figures.heat_map(cells, title, measure.high_is_good)
    return charts
