"""The benchmarks measure what they name, and their records say whether they still hold."""

import json
import subprocess
import sys
from unittest import mock

import pytest
import torch
import typer
import yaml
from helpers import ROOT, backdoored_cnn, tiny_settings

from benchmarks import cleanse, large, searching
from benchmarks.record import Records
from benchmarks.store import MARK, is_current, marked_table, stamp
from flwr_sepal import Defense
from flwr_sepal.flower.arrays import to_weights
from flwr_sepal.lab import Task
from flwr_sepal.lab.provenance import Provenance
from flwr_sepal.lab.sweeps import runner
from flwr_sepal.models import cnn
from flwr_sepal.nn.classifier import Classifier
from flwr_sepal.store.folder import RunFolder


@pytest.mark.slow
def test_the_docs_tables_are_what_the_records_give():
    assert not subprocess.call([sys.executable, "-m", "benchmarks.publish", "--check"], cwd=ROOT)


def test_a_record_is_current_until_its_code_changes(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (file := tmp_path / "measured.py").write_text("steps = 1\n")
    record = json.loads(json.dumps(stamp("measured")))
    file.write_text("steps = 1  # enough\n")
    assert is_current(record)
    (fitted := tmp_path / "measured.json").write_text("[1]")
    assert not is_current(record)
    fitted.unlink()
    file.write_text("steps = 2\n")
    assert not is_current(record)
    file.unlink()
    assert not is_current(record)
    assert not is_current({})


def test_only_rows_of_other_code_are_marked():
    rows = [(["a", "1"], True), (["b", "2"], False)]
    assert f"| a | 1 |\n| b {MARK} | 2 |\n\n{MARK} Measured" in marked_table(["x", "y"], rows)
    assert MARK not in marked_table(["x", "y"], rows[:1])


def test_a_sweeps_records_are_one_file_and_only_outdated_runs_are_repeated(
    tiny_data, tmp_path, monkeypatch
):
    played = []

    def launch(settings, **_):
        played.append(settings.defense)
        summary = {"format-version": 1, "main_accuracy": len(played), "attack_success_rate": 0}
        summary |= {"settings": settings.portable(), "keys": Provenance().of(Task(settings))}
        (folder := RunFolder.claim(settings.out)).create()
        (folder.path / "summary.json").write_text(json.dumps(summary))
        return summary

    def shown(**changes):
        grid = {"defense": ["krum", "own.py:Own"]}
        sweep = {"settings": tiny_settings(tiny_data, **changes), "grid": grid}
        (tmp_path / "s.yaml").write_text(yaml.safe_dump(sweep))
        found = (run.summary for run in records.results().runs)
        return [each and (each["main_accuracy"], each["current"]) for each in found]

    monkeypatch.setattr(runner, "launch", launch)
    (own := tmp_path / "own.py").write_text("from flwr_sepal import Defense as Own\n")
    records, running = Records(str(tmp_path / "s.yaml"), tmp_path), {"jobs": 1, "in_process": True}
    assert shown() == [None, None]
    records.update({"defense": ["krum"]}, tmp_path / "first", **running)
    assert shown() == [(1, True), None]
    records.update({}, tmp_path / "second", **running)
    own.write_text(own.read_text() + "steps = 2\n")
    assert shown(momentum=0.5) == [(1, False), (2, False)]
    assert shown() == [(1, True), (2, False)]
    with pytest.raises(typer.BadParameter, match="would not have the settings"):
        records.update({"rounds": 1}, tmp_path / "third", **running)
    records.update({}, tmp_path / "third", **running)
    assert shown() == [(1, True), (3, True)]
    assert len((tmp_path / "s.jsonl").read_text().splitlines()) == 2


@pytest.mark.slow
def test_the_plain_loop_finds_a_backdoor(fashion):
    model = Classifier(backdoored_cnn(fashion.train[:4000], 7), (1, 28, 28))
    sizes = cleanse.trigger_sizes(model, fashion.test[:16].to("cpu").images, steps=40)
    assert sizes.index(min(sizes)) == 7


@pytest.fixture
def pair(tiny_data):
    return {"dataset": tiny_data, "clients": 2, "rounds": 1, "attack": "poison"}


@pytest.mark.slow
def test_the_cost_is_sepals_time_beside_the_training_under_fedavg(pair, tmp_path):
    figures = searching.cost(tmp_path, pair)
    runs = {f.config()["defense"]: f.summary() for f in map(RunFolder, tmp_path.iterdir())}
    assert figures == {
        "client_seconds": runs["fedavg"]["client_seconds"],
        "defended_client_seconds": runs["sepal"]["client_seconds"],
        "defense_seconds": runs["sepal"]["defense_seconds"],
    }


@pytest.mark.slow
def test_the_plain_loop_is_judged_by_sudas_test_on_each_of_its_updates(pair, tmp_path):
    sizes = [[40.0, 41, 2, 42], [40.0, 41, 39, 42]]
    with mock.patch.object(cleanse, "trigger_sizes", side_effect=sizes):
        rejections = searching.search(tmp_path, pair)["rejections"]
    assert sorted(each["loop"] for each in rejections) == [False, True]
    (suda,) = [f for f in map(RunFolder, tmp_path.iterdir()) if f.config()["defense"] == "suda"]
    verdicts = [(each["role"], not each["accepted"]) for each in suda.rounds()[-1]["verdicts"]]
    assert [(each["role"], each["suda"]) for each in rejections] == verdicts


def test_both_sides_of_the_overhead_aggregate_the_same_replies():
    models = []
    for defense in (None, Defense()):
        bench = large.Bench(defense, 5, "cnn")
        start = to_weights(bench.arrays)
        with mock.patch.object(torch, "rand_like", torch.ones_like):
            bench.round()
        models.append({key: to_weights(bench.arrays)[key] - start[key] for key in bench.keys})
    moved = {key: torch.full_like(change, 5e-4) for key, change in models[0].items()}
    torch.testing.assert_close(models, [moved, moved], rtol=0, atol=1e-6)


def test_the_overhead_is_each_sides_quickest_round(tmp_path):
    with mock.patch.object(large.Bench, "round", side_effect=[5, 9, 3, 8, 4, 6, 7, 7, 9, 9]):
        assert large.overhead(tmp_path, "cnn") == {"bare": 3, "defended": 6}


@pytest.mark.slow
def test_the_peak_of_memory_includes_the_replies(tmp_path):
    figures = large.memory(tmp_path, "cnn", 1)
    size = sum(each.nbytes for each in cnn(large.SHAPE, 10).state_dict().values())
    assert figures["replies"] == 20 * size >> 20 > 0
    assert figures["replies"] < figures["peaks"][0] < 4096


@pytest.mark.slow
def test_the_gpu_commands_need_no_ray():
    code = "import sys; sys.modules['ray'] = None; "
    code += "from benchmarks import full_size, paper_row, searching"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
