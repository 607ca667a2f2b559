"""The docs' examples run, and their tables match the records and the schemas."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
import typer
from flwr.app import ArrayRecord
from helpers import backdoored_cnn, blocks, tiny_settings
from PIL import Image
from typer.testing import CliRunner

from benchmarks.publish import PAGES
from flwr_sepal.cli import app
from flwr_sepal.flower.local import LocalGrid
from flwr_sepal.lab import check
from flwr_sepal.lab.app import copy_app
from flwr_sepal.lab.config_files import parse_pairs, read_experiment
from flwr_sepal.lab.sweeps.plan import Sweep
from flwr_sepal.models import cnn
from flwr_sepal.store.folder import RunFolder


@pytest.mark.slow
def test_the_library_examples(fashion, tmp_path, monkeypatch):
    data = fashion.train[:200].to("cpu")
    dataset = torch.utils.data.TensorDataset(data.images, data.labels)
    names = {
        "Net": lambda: cnn((1, 28, 28), 10),
        "loader": torch.utils.data.DataLoader(dataset, 20),
    }
    for code in blocks("README.md", "python") + blocks("docs/library.md", "python"):
        exec(code, names)
    initial = ArrayRecord(names["Net"]().state_dict())
    names["strategy"].start(LocalGrid(names["app"], 2), initial, num_rounds=1)
    verdicts = names["strategy"].record.verdicts.values()
    assert max(verdict.evidence["surrogate-accuracy"] for verdict in verdicts) > 0.2

    monkeypatch.chdir(tmp_path)
    (code,) = blocks("docs/reports.md", "python")
    exec(code, names | {"grid": LocalGrid(names["app"], 2), "initial_arrays": initial})
    assert "Surrogate images" in (tmp_path / "report.html").read_text("utf-8")


def test_the_scanning_example(fashion, capsys):
    clean, model = fashion.train[7000:].to("cpu"), backdoored_cnn(fashion.train[:7000], 9)
    (code,) = blocks("docs/scanning.md", "python")
    exec(code, names := {"model": model, "images": clean.images, "labels": clean.labels})
    assert f"# {capsys.readouterr().out}" in code
    assert names["model"] is not model


@pytest.mark.slow
def test_a_users_own_folder_and_model_from_run_to_report(fashion, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, label in enumerate(fashion.test.labels[:200].tolist()):
        (folder := tmp_path / "pictures" / f"sorte {label} é").mkdir(parents=True, exist_ok=True)
        Image.fromarray(fashion.test.images[number, 0].numpy()).save(folder / f"{number}.PNG")
    (tmp_path / "net.py").write_text(*blocks("docs/own-data.md", "python"))
    (command,) = blocks("docs/own-data.md", "sh")
    brief = ["rounds=1", "clients=2", "--out", "runs/first"]
    result = CliRunner().invoke(app, [*shlex.split(command)[1:], *brief])
    assert result.exit_code == 0
    assert result.output.index("10 classes: 0=sorte 0 é") < result.output.index("round 1/1")
    assert "class 2 (sorte 2 é)" in (tmp_path / "runs/first/report.html").read_text("utf-8")
    shutil.copytree("runs/first", "runs/second")
    for line in blocks("docs/reports.md", "sh")[0].splitlines():
        assert CliRunner().invoke(app, shlex.split(line, comments=True)[1:]).exit_code == 0
    for file in ("comparison.html", "runs/first/node-1.html", "paper/first-success.pdf"):
        assert (tmp_path / file).exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_commands_exist(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M) if anchor else [""]
        assert anchor in [
            re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles
        ]
    commands = typer.main.get_command(app).commands
    for line in re.findall(r"^sepal (.*)", "".join(blocks(page, "sh")).replace("\\\n", ""), re.M):
        name, *arguments = shlex.split(line, comments=True)
        commands[name].make_context(name, arguments)


def test_the_experiment_and_sweep_files(tmp_path):
    for name, text in zip(("e.yaml", "s.yaml"), blocks("docs/experiments.md", "yaml"), strict=True):
        (tmp_path / name).write_text(text)
    assert check(read_experiment([str(tmp_path / "e.yaml")]), with_data=False).attackers == 12
    cells = Sweep.load(str(tmp_path / "s.yaml")).cells()
    assert len([check(cell.values, with_data=False) for cell in cells]) == 12


@pytest.mark.slow
def test_a_new_built_in_is_one_file_and_one_line(tiny_data, tmp_path):
    """Also with the absolute names that only a checkout has."""
    checkout, code = copy_app(tmp_path), blocks("docs/plug-ins.md", "python")[0]
    (checkout / "attacks/faint.py").write_text(
        code.replace("\n\n\n", "\nfrom attacks.base import Attack\n", 1)
    )
    (checkout / "strategies/longest.py").write_text(code)
    lines = {
        "attacks": '"faint": "attacks.faint:Faint",',
        "strategies": '"drop": ".longest:DropLongest",',
    }
    for folder, line in lines.items():
        table = checkout / folder / "__init__.py"
        table.write_text(table.read_text().replace("{\n", "{\n" + line, 1))
    values = tiny_settings(tiny_data, out=str(tmp_path / "run"), attack="faint", defense="drop")
    local = [sys.executable, "-m", "server_app"]
    subprocess.run(local, input=json.dumps(values).encode(), cwd=checkout, check=True)
    reasons = [verdict["reason"] for verdict in RunFolder(tmp_path / "run").rounds()[0]["verdicts"]]
    assert reasons.count("too long") == 1


@pytest.mark.parametrize("defense", ["suda", "flsad"])
def test_each_option_that_restores_a_paper_is_accepted(defense):
    text = next(page for page in PAGES if page.name == "defenses.md").read_text("utf-8")
    section = re.search(rf"^## {defense}\n.*?^## ", text, re.I | re.M | re.S)[0]
    pairs = re.findall(r"`(?:defense-options\.)?([a-z-]+=[\w.]+)`", section)
    assert pairs
    for pair in pairs:
        check({"defense": defense, "defense-options": parse_pairs([pair])}, with_data=False)
