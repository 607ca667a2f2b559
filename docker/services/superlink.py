"""A SuperLink on loopback, with TLS and node authentication, and the commands that drive it."""

import json
import subprocess
import time
from pathlib import Path
from typing import Any

import tomli_w

from flwr_sepal.errors import RunError
from flwr_sepal.lab.app import copy_app
from flwr_sepal.lab.launch import isolated_environment
from flwr_sepal.lab.processes import Supervisor
from flwr_sepal.lab.settings import Settings
from services.keys import tls_identity
from services.network import LINK, listening


class SuperLink:
    """Keeps its key and its state no longer than `home` and `supervisor` last."""

    def __init__(self, supervisor: Supervisor, home: Path) -> None:
        self._home, self._environment = home, isolated_environment(home)
        key, certificate = home / "link.key", home / "link.crt"
        tls_identity(key, certificate, [LINK[0]])
        own = {"address": f"{LINK[0]}:{LINK[1]}", "root-certificates": str(certificate)}
        (home / ".flwr").mkdir()
        connections = {"superlink": {"default": "own", "own": own}}
        (home / ".flwr" / "config.toml").write_text(tomli_w.dumps(connections))
        command = [
            "flower-superlink",
            "--enable-supernode-auth",
            f"--host={LINK[0]}",
            f"--port={LINK[1]}",
            f"--ssl-keyfile={key}",
            f"--ssl-certfile={certificate}",
            f"--ssl-ca-certfile={certificate}",
        ]
        # It echoes every request and the app's output, so its log is shown only if it fails.
        with (home / "link.log").open("wb") as log:
            link = supervisor.start(
                command, cwd=home, env=self._environment, stdout=log, stderr=log
            )
        while not listening(LINK):
            if link.poll() is not None:
                raise RunError(f"the SuperLink did not start:\n{(home / 'link.log').read_text()}")
            time.sleep(0.5)

    def register(self, public_key: bytes) -> int:
        """Admit a node, and return its id."""
        (self._home / "node.pub").write_bytes(public_key)
        return int(self._ask("supernode", "register", "node.pub")["node-id"])

    def run(self, settings: Settings) -> None:
        """Run the app to its end and show its log. `flwr run` itself exits 0 after a failure."""
        (self._home / "run.toml").write_text(tomli_w.dumps(settings.run_config()), "utf-8")
        run = str(self._ask("run", str(copy_app(self._home)), "--run-config", "run.toml")["run-id"])
        follow = ["flwr", "log", run, "--stream"]
        subprocess.run(follow, cwd=self._home, env=self._environment)
        while "finished" not in (state := self._ask("list", "--run-id", run)["runs"][0])["status"]:
            time.sleep(2)
        if state["status"] != "finished:completed":
            raise RunError(f"the run ended as {state['status']}: {state['status-details']}")

    def _ask(self, *arguments: str) -> dict[str, Any]:
        command = ["flwr", *arguments, "--format", "json"]
        done = subprocess.run(
            command, cwd=self._home, env=self._environment, capture_output=True, text=True
        )
        try:
            answer: dict[str, Any] = json.loads(done.stdout)
        except ValueError:
            answer = {"error-message": done.stdout + done.stderr}
        if not answer.get("success"):
            raise RunError(f"flwr {arguments[0]} failed: {answer['error-message'].strip()}")
        return answer
