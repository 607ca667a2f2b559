"""Attacks, triggers and defenses from outside, and the built-in ones from an installed wheel."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, blocks, install_wheel, run, tiny_settings
from test_runtime import SEPAL
from typer.testing import CliRunner

import flwr_sepal
from flwr_sepal import SetupError
from flwr_sepal.cli import app
from flwr_sepal.lab import Campaign, Catalog, Task, build_strategy, check
from flwr_sepal.lab.config_files import read_experiment
from flwr_sepal.models import MODELS, build_model

CATALOG = Catalog.installed()
TABLES = (CATALOG.attacks, CATALOG.triggers, CATALOG.defenses)
EXAMPLE, BUILDING = blocks("docs/plug-ins.md", "python")


@pytest.fixture(autouse=True)
def mine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "mine.py").write_text(EXAMPLE)
    yield tmp_path / "mine.py"
    for table in TABLES:
        vars(table).pop("registered", None)
    for name in ("mine", "kit", "kit.ours", "helper"):
        sys.modules.pop(name, None)


def register(folder, entry_points):
    (info := folder / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text(entry_points)
    sys.path.append(str(folder))
    for table in TABLES:
        vars(table).pop("registered", None)


def checked(*pairs):
    return check(read_experiment(pairs), with_data=False)


def test_the_documented_command(tiny_data, tmp_path):
    (command,) = blocks("docs/plug-ins.md", "sh")
    folder = run(
        tiny_data, tmp_path / "run", **read_experiment(command.replace("\\", "").split()[2:])
    )
    assert [verdict["reason"] for verdict in folder.rounds()[0]["verdicts"]].count("too long") == 2
    stored = folder.config()
    assert (stored["trigger-options"], stored["attack-options"]["strength"]) == ({"width": 2}, 0.5)
    (backdoor,) = Campaign.of(Task(check(stored))).backdoors
    assert backdoor.trigger(torch.zeros(1, 1, 14, 14)).sum() == 14 * 14 - 10 * 10


@pytest.mark.parametrize(
    "name", ["mine.py:Faint", "mine:Faint", "kit.ours:Faint", "my attack-2.py:Faint"]
)
def test_spellings_keep_working_from_another_folder(tmp_path, monkeypatch, name):
    (tmp_path / "kit").mkdir()
    for file in ("kit/ours.py", "my attack-2.py"):
        (tmp_path / file).write_text(EXAMPLE)
    values = read_experiment([f"attack={name}", "attack-options.strength=0.25"])
    monkeypatch.chdir(ROOT)
    assert check(values, with_data=False).attack_options["strength"] == 0.25


@pytest.mark.parametrize("stem", ["attacks", "strategies", "random"])
def test_a_file_may_have_any_modules_name_and_import_its_neighbours(tmp_path, stem):
    (tmp_path / "helper.py").write_text("from flwr_sepal.models import cnn")
    (tmp_path / f"{stem}.py").write_text(f"{EXAMPLE}\nfrom helper import cnn")
    before = sys.modules[stem]
    assert checked(f"defense={stem}.py:DropLongest").defense_options == {"count": 1}
    assert build_model(f"{stem}.py:cnn", (1, 4, 4), 3)(torch.rand(2, 1, 4, 4)).shape == (2, 3)
    assert sys.modules[stem] is before


def test_files_of_one_name_in_two_folders_stay_apart(tmp_path):
    (tmp_path / "v2").mkdir()
    (tmp_path / "v2/mine.py").write_text(EXAMPLE.replace("= 0.5", "= 0.7"))
    found = [checked(f"attack={folder}/mine.py:Faint").attack_options for folder in (".", "v2")]
    assert [options["strength"] for options in found] == [0.5, 0.7]


ODD = """
from pydantic import model_validator

class Picky(Defense):
    low: int
    high: int = 3
    layers: dict[str, float] = {}

    @model_validator(mode="after")
    def _ordered(self):
        if self.low > self.high:
            raise ValueError("low is over high")
        return self

class Bare(Frame):
    def __init__(self, design, width=1):
        super().__init__(design, width)
"""


@pytest.mark.parametrize(
    ("pairs", "cause"),
    [
        ("attack=mine.py:Faint attack-options.strenght=1", "did you mean 'strength'"),
        ("defense=mine.py:DropLongest defense-options.count=0", "count='0' should be greater"),
        ("trigger=mine.py:Frame trigger-options.width=x", "trigger-options.width='x' should be"),
        ("trigger=mine.py:Bare trigger-options.width=x", "should be a valid integer"),
        ("trigger-options.width=1", "trigger-options.width is not a setting"),
        ("defense=mine.py:Picky", "defense-options.low has no default; set it"),
        ("defense=mine.py:Picky defense-options.low=4", "defense-options: low is over high"),
        ("defense=mine.py:Faint", "no subclass of flwr_sepal.Defense"),
        ("trigger=mine.py:Absent", "trigger: mine has no function or class Absent"),
        ("attack=absent.py:Faint", "attack: there is no module absent"),
        ("attack=absent:Faint", "No module named 'absent'"),
        ("attack=broken.py:Faint", "importing broken failed.*SyntaxError"),
        ("attack=mine.py:Faint()", "must have the form"),
        ("attack=mine.py", "FILE.py:Class"),
    ],
)
def test_a_wrong_plug_in_is_refused_with_its_cause(mine, pairs, cause):
    mine.write_text(EXAMPLE + ODD)
    mine.with_name("broken.py").write_text("class")
    with pytest.raises(SetupError, match=cause):
        checked(*pairs.split())


def test_keys_within_an_option_stay_as_written(mine):
    mine.write_text(EXAMPLE + ODD)
    settings = checked("defense=mine.py:Picky", "defense_options={low: 1, layers: {conv_1: 2}}")
    assert settings.defense_options["layers"] == {"conv_1": 2}


def test_entry_points_add_names_and_replace_none(tmp_path):
    register(
        tmp_path,
        "[flwr_sepal.attacks]\nfaint = mine:Faint\ndba = mine:Faint\nlost = absent:Lost\n"
        "[flwr_sepal.triggers]\nframe = mine:Frame\n[flwr_sepal.defenses]\ndrop = mine:DropLongest",
    )
    settings = checked("attack=faint", "trigger=frame", "defense=drop")
    assert (settings.trigger_options, settings.defense_options) == ({"width": 1}, {"count": 1})
    with pytest.raises(SetupError, match="did you mean 'faint'"):
        checked("attack=fiant")
    with pytest.raises(SetupError, match="both a built-in one and mine:Faint"):
        checked("attack=dba")
    shown = " ".join(CliRunner().invoke(app, ["list", "attacks"]).output.split())
    assert "faint Train on a weaker trigger than the one that is used later." in shown
    assert "lost Unusable: attack: importing absent failed" in shown


def test_the_list_has_a_line_for_every_name():
    lines = CliRunner().invoke(app, ["list"]).output.splitlines()
    described = {line.split()[0]: line for line in lines if len(line.split()) > 2}
    sweeps = [file.stem for file in (ROOT / "flwr_sepal/lab/sweeps/shipped").glob("*.yaml")]
    assert set(described) == {*MODELS, *sweeps, *(name for table in TABLES for name in table)}
    assert described["flame"].endswith("[Nguyen et al., 2022]")


def test_the_default_defense_gets_clean_data_only_on_request(tiny_data):
    def built(**values):
        task = Task(check(tiny_settings(tiny_data, **values)))
        return build_strategy(task, None, CATALOG).defense

    assert type(built(defense="sepal")) is flwr_sepal.Sepal
    assert flwr_sepal.Sepal().use_clean_data
    assert not built(defense="sepal").use_clean_data
    assert not built(defense="flwr_sepal:Sepal").use_clean_data
    assert built(defense="sepal", defense_options={"use_clean_data": True}).use_clean_data


SURVEY = """
import json, sys
from flwr_sepal import Attack, Defense, Verdict
from flwr_sepal.lab import Catalog
from flwr_sepal.models import cnn

Net = lambda: cnn((1, 28, 28), 10)
exec(sys.argv[1])
classes = [table.lookup(name) for table in vars(Catalog.installed()).values() for name in table]
assert all(issubclass(type("Mine", (each,), {"__module__": "mine"}), each) for each in classes)
assert not {"attacks", "strategies"} & set(sys.modules)
assert DBA in classes and type(strategy.defense) in classes
print(json.dumps([sys.modules[each.__module__].__file__ for each in classes]))
"""


@pytest.mark.slow
def test_an_installed_wheel_sweeps_an_outside_attack_against_an_outside_defense(
    tiny_data, tmp_path
):
    site = install_wheel(tmp_path)
    options = {"env": os.environ | {"PYTHONPATH": str(site)}, "text": True, "timeout": 400}
    files = json.loads(subprocess.check_output([sys.executable, "-c", SURVEY, BUILDING], **options))
    assert all(site in Path(file).parents for file in files)
    assert [len(list(site.rglob(name))) for name in ("dba.py", "flame.py")] == [1, 1]

    settings = tiny_settings(tiny_data, rounds=1, attackers=1, attack="mine.py:Faint")
    settings |= {"attack-options": {"boost": True}, "defense": "mine.py:DropLongest"}
    (tmp_path / "s.yaml").write_text(json.dumps({"settings": settings, "seeds": [1, 2, 3]}))
    sweep = [*SEPAL, "sweep", "s.yaml", "--in-process", "--out", "out"]
    assert "3 runs to do" in subprocess.check_output(sweep, **options)
    assert "0 runs to do" in subprocess.check_output(sweep, **options)
    (row,) = csv.DictReader((tmp_path / "out/s.csv").read_text("utf-8").splitlines())
    assert row["runs"] == "3"
    assert (float(row["attackers_rejected_mean"]), float(row["honest_rejected_mean"])) == (100, 0)
