import csv
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import yaml
from helpers import run, tiny_settings
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from markdown_it.common.utils import escapeHtml
from typer.testing import CliRunner

from flwr_sepal import SetupError
from flwr_sepal.cli import app
from flwr_sepal.errors import RunError
from flwr_sepal.lab import Task, check
from flwr_sepal.lab.provenance import Provenance
from flwr_sepal.lab.sweeps.cache import RunStore
from flwr_sepal.lab.sweeps.plan import SHIPPED, Sweep
from flwr_sepal.lab.sweeps.runner import Plan
from flwr_sepal.report.measures import MEASURES
from flwr_sepal.report.results import Outcome, Results
from flwr_sepal.store.folder import RunFolder


def sweep_file(tmp_path, **values):
    (tmp_path / "s.yaml").write_text(yaml.safe_dump(values, sort_keys=False))
    return str(tmp_path / "s.yaml")


@pytest.mark.parametrize("name", sorted(path.stem for path in SHIPPED.glob("*.yaml")))
def test_shipped_sweeps_validate(name):
    sweep = Sweep.load(name, {"seeds": 1})
    checked = [check(cell.values, with_data=False) for cell in sweep.cells()]
    assert sweep.name == name
    assert sweep.needs_gpu == any(settings.model != "cnn" for settings in checked)
    assert len({str(settings) for settings in checked}) == len(checked)


def test_the_gauntlet_and_the_population_span_the_attacks_and_the_numbers_of_attackers():
    cells = [check(cell.values, with_data=False) for cell in Sweep.load("gauntlet").cells()]
    assert {2, 12, 30, 40} <= {cell.attackers for cell in cells}
    assert 14 in {cell.trigger_size for cell in cells}
    assert {cell.participation for cell in cells} == {"random", "fixed", "single-shot"}
    from attacks import ATTACKS, TRIGGERS
    from benchmarks.population.draws import draw

    drawn = [*cells, *(draw("any", number) for number in range(1, 600, 2))]
    on_surrogate_data = {"align-weight", "align-clean", "surrogate-inert"}
    assert on_surrogate_data <= {cell.attack for cell in cells}
    assert {each.attack for each in drawn} | {"none", "sabotage"} == set(ATTACKS)
    assert {each.trigger for each in drawn} == set(TRIGGERS)


def test_the_command_line_picks_points_and_overrides_settings():
    changes = {
        "data": "svhn",
        "attackers": [4],
        "defense": ["suda", "mars"],
        "rounds": 3,
        "seed": 9,
    }
    suda, mars = (cell.values for cell in Sweep.load("suda-table-1", changes).cells())
    assert (suda["dataset"], suda["target"], suda["rounds"], suda["seed"]) == ("svhn", 5, 3, 9)
    assert suda["defense-options"]["batch-size"] == 128
    assert "defense-options" not in mars
    with pytest.raises(SetupError, match="no point 'dab'; did you mean 'dba'"):
        Sweep.load("gauntlet", {"scenario": "dab"})


def test_an_oversized_sweep_is_refused_before_it_is_expanded(tmp_path):
    grid = {axis: list(range(1000)) for axis in ("rounds", "clients", "target")}
    with pytest.raises(SetupError, match="1000000000 runs"):
        Sweep.load(sweep_file(tmp_path, grid=grid)).cells()


def results(sweep, numbers):
    def summary(cell):
        main, attack = numbers(cell)
        measured = {"main_accuracy": main, "attack_success_rate": attack}
        return (
            {each.field: 0 for each in MEASURES.values()}
            | measured
            | {"settings": {"attackers": 1}}
        )

    return sweep.results([Outcome(c.labels, c.seed, summary(c)) for c in sweep.cells()])


def test_scores_by_hand_and_the_warning_for_a_weak_attack(tmp_path):
    grid = {"scenario": {"a": {}, "b": {}, "weak": {}}, "defense": ["krum"]}
    numbers = {
        "oracle": {"a": (88, 1), "b": (86, 10), "weak": (88, 1)},
        "fedavg": {"a": (88, 99), "b": (88, 99), "weak": (88, 49)},
        "krum": {"a": (87, 8), "b": (80, 12), "weak": (10, 49)},
    }
    sweep = Sweep.load(sweep_file(tmp_path, grid=grid, scored=True))
    text = results(sweep, lambda c: numbers[c.labels["defense"]][c.labels["scenario"]]).markdown()
    assert "| krum | 7.0 (a) | 6.0 (b) | 2 of 3 |" in text
    assert "weak reaches ASR 49.0 undefended" in text


def test_tables_give_mean_and_spread_and_keep_labels_as_text(tmp_path):
    grid = {"case": {"=1+1|<b>": {}}}
    sweep = Sweep.load(sweep_file(tmp_path, grid=grid, seeds=[1, 2, 3], columns=["MA"]))
    markdown, table = results(sweep, lambda cell: (80 + 2 * cell.seed, 0)).write(tmp_path)
    assert r"| =1+1\|\<b\> | 84.0 ± 2.0 (worst 82.0) | 3 |" in markdown.read_text("utf-8")
    (row,) = csv.DictReader(table.read_text().splitlines())
    assert (row["case"], row["main_accuracy_sd"]) == ("'=1+1|<b>", "2.0")
    assert row["main_accuracy_worst"] == "82"


def test_one_failed_seed_is_not_averaged_away(tmp_path):
    sweep = Sweep.load(sweep_file(tmp_path, grid={"defense": ["x"]}, seeds=[0, 1, 2], scored=True))
    success = {"oracle": [2, 2, 2], "fedavg": [99, 99, 99], "x": [2.1, 2.9, 66.1]}
    text = results(sweep, lambda c: (88, success[c.labels["defense"]][c.seed])).markdown()
    assert "| x | 64.1 (all, seed 2) |" in text
    assert "| x | 88.0 ± 0.0 | 23.7 ± 36.7 (worst 66.1) | 0.0 ± 0.0 | 3 |" in text


@given(
    st.lists(st.sampled_from([*"\\`*_[]()<>#+-=!&~|.\n ", "1", "amp;", "b", "    "]), min_size=1)
)
@example(["1", ".", " ", "b"])
@example(["-", "-", "-"])
def test_a_description_stays_text_in_markdown(pieces):
    text = "".join(pieces)
    page = Results("s", [Outcome({"a": text}, 0, None)], description=text).markdown()
    html = MarkdownIt().enable(["table", "strikethrough"]).render(page)
    plain = escapeHtml(" ".join(text.split()))
    assert html.startswith(
        "<h1>s, version 1</h1>\n" + f"<p>{plain}</p>\n" * bool(plain) + "<table>"
    )
    assert f"<tr>\n<td>{plain}</td>\n<td>not run</td>" in html


def test_a_label_keeps_its_spelling_while_settings_take_either(tmp_path):
    source = sweep_file(tmp_path, grid={"case": {"my_label": {"poison_ratio": 0.5}, "other": {}}})
    for changes in ({}, {"case": ["my_label"]}):
        cell = Sweep.load(source, changes).cells()[0]
        assert (cell.labels, cell.values["poison-ratio"]) == ({"case": "my_label"}, 0.5)


@pytest.mark.slow
def test_a_sweep_survives_a_failed_cell_and_skips_what_is_done(tiny_data, tmp_path):
    source = sweep_file(
        tmp_path, settings=tiny_settings(tiny_data, rounds=1), grid={"target": [9, 1]}
    )
    command = ["sweep", source, "--out", str(tmp_path), "--in-process", "--jobs", "2"]
    first = CliRunner().invoke(app, command)
    assert isinstance(first.exception, RunError)
    assert "target=9 is no class" in first.output
    assert "| 9 | not run |" in (tmp_path / "s.md").read_text("utf-8")
    second = CliRunner().invoke(app, [*command, "target=[1]"])
    assert second.exit_code == 0
    assert "0 runs to do" in second.output


def test_a_finished_run_counts_only_for_its_own_settings_code_and_data(tiny_data, tmp_path):
    data, code = Path(shutil.copy(tiny_data, tmp_path)), tmp_path / "own.py"
    code.write_text(first := "import flwr_sepal\nclass Own(flwr_sepal.Defense): pass\n")
    settings = check(tiny_settings(str(data), defense=f"{code}:Own")).fitted()

    def folder(**changes):
        return RunStore(tmp_path).folder_for(settings.model_copy(update=changes))

    def finish(keys):
        (done := folder()).create()
        (done.path / "summary.json").write_text(json.dumps({"format-version": 1, "keys": keys}))
        return done

    keys = Provenance().of(Task(settings))
    finish(keys | {"code": "edited while the run started"})
    assert not folder().summary()
    assert finish(keys) == folder()
    assert not folder(momentum=0.5).summary()
    code.write_text(first + "Own.limit = 1\n")
    assert not folder().summary()
    code.write_text(first + "# as it was\n")
    assert folder().summary()
    with np.load(tiny_data) as file:
        np.savez(data, **{key: file[key][::-1] for key in file})
    os.utime(data, (0, 0))
    assert not folder().summary()
    data.unlink()
    assert not folder().summary()


@pytest.mark.slow
def test_a_sweep_that_was_stopped_resumes_its_unfinished_run(tiny_data, tmp_path):
    plan = Plan.of(Sweep.load(sweep_file(tmp_path, settings=tiny_settings(tiny_data))))
    plan.run(tmp_path, print, jobs=1, in_process=True, seconds=0)
    folder = RunStore(tmp_path / "runs").folder_for(plan.cells[0][1]).path
    with mock.patch.object(RunFolder, "finish"):
        played = run(tiny_data, folder).rounds()
    assert plan.results(tmp_path).missing == 1
    plan.run(tmp_path, print, jobs=1, in_process=True)
    assert (plan.results(tmp_path).missing, RunFolder(folder).rounds()) == (0, played)


def test_runs_cannot_carry_on_from_one_another_through_a_folder():
    with pytest.raises(SetupError, match="leave out 'folder'"):
        Sweep.load("no-attack", {"folder": "memory"}).cells()
