"""The course of docs/operating.md, on a SuperLink and four SuperNodes."""

import json
import os
import runpy
import shutil
import signal
import subprocess
from importlib import import_module

import numpy as np
import psutil
import pytest
import tomli_w
from deployed import until
from helpers import ROOT

from flwr_sepal.lab.launch import free_port, isolated_environment
from flwr_sepal.lab.processes import Supervisor
from flwr_sepal.store.audit import AuditFolder
from flwr_sepal.store.checkpoint import Checkpoint

SITES = ("mallory", "north", "south", "west")
APP = ROOT / "tests/consortium"


class Consortium:
    def __init__(self, supervisor, home, data):
        self.supervisor, self.home, self.data, self.port = supervisor, home, data, free_port()
        self.environment = isolated_environment(home) | {"PYTHONPATH": str(ROOT)}
        self.folder, self.names, keys = (
            AuditFolder(home / "sepal"),
            {},
            import_module("services.keys"),
        )
        keys.tls_identity(home / "link.key", home / "link.crt", ["127.0.0.1"])
        own = {"address": f"127.0.0.1:{self.port}", "root-certificates": str(home / "link.crt")}
        (home / ".flwr").mkdir()
        connections = {"superlink": {"default": "own", "own": own}}
        (home / ".flwr/config.toml").write_text(tomli_w.dumps(connections))
        self.paused = home / "paused"
        shutil.copytree(APP, home / "consortium")
        self.start_link()
        for partition, name in enumerate(SITES):
            (home / f"{name}.pub").write_bytes(keys.node_key(home / name))
            self.names[self.flwr("supernode", "register", f"{name}.pub")["node-id"]] = name
            self.start(
                "flower-supernode",
                f"--superlink={own['address']}",
                f"--port={free_port()}",
                f"--node-config=partition-id={partition}",
                f"--auth-supernode-private-key={name}",
                "--root-certificates=link.crt",
            )

    def start(self, *command):
        with (self.home / f"{command[0]}.log").open("ab") as log:
            return self.supervisor.start(
                command, self.environment, cwd=self.home, stdout=log, stderr=log
            )

    def start_link(self):
        tls = ["--ssl-keyfile=link.key", "--ssl-certfile=link.crt", "--ssl-ca-certfile=link.crt"]
        lasting = ["--enable-supernode-auth", "--database=link.db"]
        self.link = self.start("flower-superlink", f"--port={self.port}", *tls, *lasting)
        until(lambda: import_module("services.network").listening(("127.0.0.1", self.port)), 120)

    def command(self, *command):
        return subprocess.run(command, cwd=self.home, env=self.environment, capture_output=True)

    def flwr(self, *arguments):
        answer = json.loads(self.command("flwr", *arguments, "--format", "json").stdout)
        assert answer["success"], answer
        return answer

    def serve(self, mode):
        """Start a run. Returns its id, and the ServerApp's process."""
        self.paused.unlink(missing_ok=True)
        config = {"data": self.data, "folder": str(self.folder.path), "mode": mode}
        config |= {"names": json.dumps(self.names), "pause": str(self.paused)}
        (self.home / "run.toml").write_text(tomli_w.dumps(config))
        run = str(self.flwr("run", "consortium", "--run-config", "run.toml")["run-id"])
        until(self.paused.exists, 300)
        return run, psutil.Process(int(self.paused.read_text()))

    def sepal(self, *arguments):
        done = self.command("sepal", arguments[0], "sepal", *arguments[1:])
        return done.returncode, done.stdout.decode()

    def events(self, kind):
        return [event for _, event in self.folder.events() if event["event"] == kind]

    def play(self):
        """Let one round run. Returns the kind of each site's verdict, and the round's event."""
        self.paused.unlink()
        until(self.paused.exists, 300)
        row = self.events("round")[-1]
        return {row["names"][str(each["node"])]: each["kind"] for each in row["verdicts"]}, row

    def attack_success(self):
        sites, data = runpy.run_path(str(APP / "sites.py")), np.load(self.data)
        stored = Checkpoint(self.folder.checkpoint_path).load()["model"]
        images = sites["stamped"](data["x_test"][data["y_test"] != 0] / 255)
        _, logits = sites["forward"]({key: value.numpy() for key, value in stored.items()}, images)
        return (logits.argmax(1) == 0).mean()


@pytest.fixture
def consortium(tmp_path, tiny_data, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docker")
    with Supervisor() as supervisor:
        yield Consortium(supervisor, tmp_path, tiny_data)


@pytest.mark.slow
def test_watch_enforce_crash_pardon_and_ban(consortium):
    hub, only_mallory = consortium, dict.fromkeys(SITES, "accepted") | {"mallory": "excluded"}

    run, server = hub.serve("watch")
    assert any(hub.play()[0] == only_mallory for _ in range(8)), hub.sepal("status")[1]
    code, text = hub.sepal("status")
    assert (code, "excluded (not yet in force)" in text) == (3, True)
    watched = hub.attack_success()
    hub.flwr("stop", run)
    hub.paused.unlink()
    until(lambda: not server.is_running() or server.status() == psutil.STATUS_ZOMBIE, 120)

    _, server = hub.serve("enforce")
    kinds, row = hub.play()
    assert (kinds, row["model"]) == (only_mallory, "backdoor removed")
    assert hub.attack_success() < watched / 3

    server.kill()
    os.killpg(hub.link.pid, signal.SIGKILL)
    hub.link.wait()
    hub.start_link()
    hub.serve("enforce")
    kinds, after = hub.play()
    assert (kinds, after["round"]) == (only_mallory, row["round"] + 1)
    assert hub.sepal("status")[0] == 4

    assert hub.sepal("pardon", "mallory")[0] == 0
    kinds, row = hub.play()
    assert kinds["mallory"] != "excluded"
    assert "given-back-by-pardon" in row["repair"]
    pardoned = hub.attack_success()

    assert hub.sepal("ban", "mallory")[0] == 0
    kinds, row = hub.play()
    assert (kinds["mallory"], "retracted-by-ban" in row["repair"]) == ("banned", True)
    assert hub.attack_success() < pardoned / 3
    assert any(each["message"].endswith("banned by the operator") for each in hub.events("alert"))
    assert "mallory" in hub.folder.report_path.read_text()
