"""Run the app to its end, on a SuperLink of its own that contacts nothing outside."""

import json
import os
import re
import shutil
import site
import socket
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

import tomli_w

from flwr_sepal.errors import RunError, SetupError
from flwr_sepal.lab.app import OFF_SWITCHES, copy_app
from flwr_sepal.lab.processes import Supervisor
from flwr_sepal.lab.settings import Settings
from flwr_sepal.nn.runtime import gpu_count
from flwr_sepal.store.folder import Row, RunFolder, progress_line

_POLL_SECONDS = 0.3
_START_POLLS = 400
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# Not the alerts about unnamed nodes, which the progress lines count.
_OUR_WARNING = re.compile(r"WARNING\s*:\s*(Sepal(?!, round \d+: node ).*)\n")


def isolated_environment(home: Path) -> dict[str, str]:
    """Return an environment in which Flower and Ray keep to `home` and to this machine."""
    # Without this file in the home folder, Ray asks cloud metadata services where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    kept = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    kept.pop("RAY_ADDRESS", None)
    return kept | OFF_SWITCHES | {
        "HOME": str(home),
        "USERPROFILE": str(home),
        "FLWR_HOME": str(home / ".flwr"),
        "PATH": os.pathsep.join([_scripts(), os.environ.get("PATH", "")]),
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONUNBUFFERED": "1",
    }  # fmt: skip


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def require_ray() -> None:
    if not find_spec("ray"):
        raise SetupError(
            "Flower simulates nodes with Ray, which is not installed. Flower brings none on "
            "Windows or with Python 3.15; use Python 3.14 on Linux, macOS or WSL, "
            "docker compose up, or sepal sweep --in-process"
        )


def federation_config(settings: Settings, cpus: int, gpus: int) -> str:
    """Size the simulation: a worker for each sampled node at most, all sharing the GPUs."""
    threads = min(settings.threads, cpus)
    workers = min(settings.sampled, cpus // threads)
    gpu_share = 1 / -(-workers // gpus) if gpus else 0.0
    return (
        f"num-supernodes={settings.nodes} client-resources-num-cpus={threads} "
        f"init-args-num-cpus={workers * threads} "
        f"client-resources-num-gpus={int(gpu_share * 1000) / 1000}"
    )


def launch(
    settings: Settings,
    *,
    in_process: bool = False,
    show: Callable[[str], None] = lambda _: None,
    cancel: threading.Event | None = None,
) -> Row:
    """Run checked settings into their `out` folder, and return the summary.

    With `resume`, a run that has not begun is started. `show` receives each round's progress and
    Sepal's warnings. Setting `cancel` ends the run.
    """
    if not in_process:
        require_ray()
    folder, cancel = RunFolder.claim(settings.out, settings.resume), cancel or threading.Event()
    folder.create()
    data_dir = str(Path(settings.data_dir).expanduser())  # the app gets another home folder
    placed = {"out": str(folder.path), "data_dir": data_dir, "resume": folder.config_path.exists()}
    settings = settings.model_copy(update=placed)
    with folder.log_path.open("ab") as log, Supervisor() as supervisor:
        home = supervisor.scratch()
        if in_process:
            runner = _start_in_process(supervisor, settings, home, log)
        else:
            runner = _start_on_superlink(supervisor, settings, home, log, cancel)
        rounds, warnings, ended = len(folder.rounds()), set(), False
        while not ended and not cancel.wait(_POLL_SECONDS):
            ended = runner.poll() is not None
            supervisor.track()
            for warning in _OUR_WARNING.findall(_read_log(folder)):
                if warning not in warnings:
                    warnings.add(warning)
                    show(warning)
            for row in folder.rounds(start=rounds):
                rounds += 1
                show(progress_line(row, settings.rounds))
    if (summary := folder.summary()) is None:
        tail = "\n".join(_read_log(folder).strip().splitlines()[-12:])
        raise RunError(f"the run failed. {folder.log_path} ends with:\n{tail}")
    return summary


def _scripts() -> str:
    return sysconfig.get_path("scripts")


def _read_log(folder: RunFolder) -> str:
    return _COLOUR.sub("", folder.log_path.read_text("utf-8", errors="replace"))


def _start_in_process(
    supervisor: Supervisor, settings: Settings, home: Path, log: IO[bytes]
) -> subprocess.Popen[bytes]:
    request = home / "run.json"
    request.write_text(json.dumps(settings.run_config()))
    with request.open() as stdin:
        options: dict[str, Any] = {"stdin": stdin, "stdout": log, "stderr": log}
        command, environment = [sys.executable, "-m", "server_app"], isolated_environment(home)
        return supervisor.start(command, cwd=copy_app(home), env=environment, **options)


def _start_on_superlink(
    supervisor: Supervisor,
    settings: Settings,
    home: Path,
    log: IO[bytes],
    cancel: threading.Event,
) -> subprocess.Popen[bytes]:
    app, port = copy_app(home), free_port()
    (home / "run.toml").write_text(tomli_w.dumps(settings.run_config()), "utf-8")
    (home / ".flwr").mkdir()
    connection = {"default": "own", "own": {"address": f"127.0.0.1:{port}", "insecure": True}}
    (home / ".flwr" / "config.toml").write_text(tomli_w.dumps({"superlink": connection}))
    # Ray keeps sockets in its folder, and their paths may have about 100 bytes: too few for
    # macOS's TMPDIR.
    short = os.environ.get("RAY_TMPDIR", "/tmp" if os.name == "posix" else None)
    environment = isolated_environment(home) | {"RAY_TMPDIR": str(supervisor.scratch(short))}

    def start(program: str, *arguments: str) -> subprocess.Popen[bytes]:
        command = [shutil.which(program, path=environment["PATH"]) or program, *arguments]
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        return supervisor.start(command, cwd=home, env=environment, **streams)

    superlink = start("flower-superlink", "--insecure", "--simulation", "--port", str(port))
    for _ in range(_START_POLLS):
        with socket.socket() as probe:
            listening = probe.connect_ex(("127.0.0.1", port)) == 0
        if listening or superlink.poll() is not None or cancel.wait(_POLL_SECONDS):
            break
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    federation = federation_config(settings, cpus or 1, gpu_count())
    return start(
        "flwr", "run", str(app), "--stream", "-c", "run.toml", "--federation-config", federation
    )
