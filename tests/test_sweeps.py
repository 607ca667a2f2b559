import csv
import os
from unittest import mock

import pytest
import yaml
from helpers import run, tiny_settings
from typer.testing import CliRunner

from flwr_sepal import SetupError
from flwr_sepal.cli import app
from flwr_sepal.errors import RunError
from flwr_sepal.lab import check
from flwr_sepal.lab.settings import Settings
from flwr_sepal.lab.sweeps.cache import RunStore
from flwr_sepal.lab.sweeps.plan import SHIPPED, Sweep
from flwr_sepal.lab.sweeps.results import FIELDS, Results
from flwr_sepal.lab.sweeps.runner import Plan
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


def test_the_gauntlet_spans_the_attacks_and_the_numbers_of_attackers():
    cells = [check(cell.values, with_data=False) for cell in Sweep.load("gauntlet").cells()]
    assert {2, 12, 30, 40} <= {cell.attackers for cell in cells}
    assert 14 in {cell.trigger_size for cell in cells}
    assert {cell.participation for cell in cells} == {"random", "fixed", "single-shot"}
    from attacks import ATTACKS, TRIGGERS

    assert {cell.attack for cell in cells} | {"none"} == set(ATTACKS)
    assert {cell.trigger for cell in cells} == set(TRIGGERS)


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
        return dict.fromkeys(FIELDS.values(), 0) | measured | {"settings": {"attackers": 1}}

    return Results(sweep, [(cell, summary(cell)) for cell in sweep.cells()])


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
    assert r"| =1+1\|\<b\> | 84.0 ± 2.0 | 3 |" in markdown.read_text("utf-8")
    (row,) = csv.DictReader(table.read_text().splitlines())
    assert (row["case"], row["main_accuracy_sd"]) == ("'=1+1|<b>", "2.0")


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

    (stored,) = (tmp_path / "runs").glob("*/summary.json")
    done = check(tiny_settings(tiny_data, rounds=1, target=1)).on_nodes(4)
    assert RunStore(tmp_path / "runs").find(done)
    assert not RunStore(tmp_path / "runs").find(Settings.parse(done.portable() | {"momentum": 0.5}))
    os.utime(stored, (0, 0))  # as if the data file had changed since
    assert not RunStore(tmp_path / "runs").find(done)


def test_a_sweep_that_was_stopped_resumes_its_unfinished_run(tiny_data, tmp_path):
    plan = Plan.of(Sweep.load(sweep_file(tmp_path, settings=tiny_settings(tiny_data))))
    plan.run(tmp_path, print, jobs=1, in_process=True, seconds=0)
    folder = RunStore(tmp_path / "runs").folder_for(plan.cells[0][1])
    with mock.patch.object(RunFolder, "finish"):
        played = run(tiny_data, folder).rounds()
    assert plan.results(tmp_path).missing == 1
    plan.run(tmp_path, print, jobs=1, in_process=True)
    assert (plan.results(tmp_path).missing, RunFolder(folder).rounds()) == (0, played)
