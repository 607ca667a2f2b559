"""Runs through the real Flower runtime, on loopback only."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import psutil
import pytest
import tomli_w
import yaml
from helpers import ROOT, install_wheel, outside_attack, run, tiny_settings

from flwr_sepal.lab.launch import free_port, isolated_environment
from flwr_sepal.lab.processes import Supervisor
from flwr_sepal.lab.settings import Settings
from flwr_sepal.store.folder import RunFolder

SEPAL = [sys.executable, "-c", "from flwr_sepal.cli import main; main()"]


def survivors(mark):
    """List the processes that carry a mark in their environment."""
    found = psutil.process_iter(["environ", "status"])
    marked = [p for p in found if mark in (p.info["environ"] or {}).values()]
    return [p for p in marked if p.info["status"] != psutil.STATUS_ZOMBIE]


def run_config(tmp_path, values):
    (tmp_path / "run.toml").write_text(tomli_w.dumps(Settings.parse(values).run_config()))
    return ["--run-config", str(tmp_path / "run.toml")]


def test_flwr_run_in_the_checkout_on_its_default_two_nodes(tiny_data, tmp_path):
    """Flower's dependency step stays on, offline: it must find nothing to install."""
    mark, settings = str(uuid.uuid4()), {"defense": "suda+flsad", "clients": "auto"}
    (tmp_path / "own").mkdir()
    settings["attack"] = outside_attack(tmp_path / "own")
    environment = isolated_environment(tmp_path) | {"MARK": mark, "UV_OFFLINE": "1"}
    environment["FLWR_LOCAL_SUPERLINK_HTTP_API_PORT"] = str(free_port())
    del environment["FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION"]
    config = run_config(tmp_path, tiny_settings(tiny_data, **settings, out=str(tmp_path / "real")))
    try:
        command = ["flwr", "run", ".", "--stream", *config]
        log = subprocess.check_output(command, cwd=ROOT, env=environment, text=True, timeout=400)
    finally:
        for process in survivors(mark):  # Flower's local SuperLink outlives the command
            process.kill()
    assert "num-supernodes=10" in log
    local = run(tiny_data, tmp_path / "local", nodes=2, **settings)
    assert RunFolder(tmp_path / "real").model_path.read_bytes() == local.model_path.read_bytes()


def test_sepal_run_from_a_wheel_equals_the_in_process_grid(tiny_data, tmp_path):
    site = install_wheel(tmp_path)
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"flwr_sepal", "bin"}
    settings = {"defense": "suda+flsad", "clients": 6, "per_round": 4}
    settings["attack"] = outside_attack(tmp_path)
    (tmp_path / "e.yaml").write_text(yaml.safe_dump(tiny_settings(tiny_data, **settings)))
    mark, scratch = str(uuid.uuid4()), tempfile.mkdtemp()  # short enough for Ray's sockets
    shown = subprocess.check_output(
        [*SEPAL, "run", "e.yaml", "seed=3", "--out", "my run"],
        cwd=tmp_path,
        env=os.environ
        | {"PYTHONPATH": str(site), "MARK": mark, "RAY_TMPDIR": scratch, "TMPDIR": scratch},
        text=True,
        timeout=400,
    )
    assert "600" in shown.partition("round 1/2")[0]  # the training images
    assert "round 2/2  MA" in shown
    assert not [*Path(scratch).glob("ray*"), *Path(scratch).glob("sepal*")]
    shutil.rmtree(scratch)
    assert not survivors(mark)
    real, local = RunFolder(tmp_path / "my run"), run(tiny_data, tmp_path / "l", seed=3, **settings)
    assert real.model_path.read_bytes() == local.model_path.read_bytes()
    assert real.summary()["attack_success_rate"] == local.summary()["attack_success_rate"]


@pytest.mark.parametrize(("victim", "status"), [("command", 130), ("server", 1)])
def test_ctrl_c_or_a_failure_exits_non_zero_and_leaves_nothing(tiny_data, tmp_path, victim, status):
    pairs = [f"dataset={tiny_data}", "defense=fedavg", "clients=2", "rounds=9999"]
    with Supervisor() as supervisor:
        command = supervisor.start(
            [*SEPAL, "run", *pairs, "--out", tmp_path], stdout=subprocess.PIPE
        )
        assert any(line.startswith(b"round") for line in command.stdout)
        started = psutil.Process(command.pid).children(recursive=True)
        supervisor.track()
        if victim == "command":
            command.send_signal(signal.SIGINT)
        else:
            (tmp_path / "rounds.jsonl").unlink()
            (tmp_path / "rounds.jsonl").symlink_to(tmp_path / "missing" / "folder")
        command.communicate(timeout=120)
        assert command.returncode == status
        assert len(started) > 3
        assert not [p for p in started if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


def test_wrong_input_exits_2_before_anything_starts(tmp_path):
    done = subprocess.run([*SEPAL, "run", "rouns=2"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "did you mean 'rounds'?" in done.stderr
