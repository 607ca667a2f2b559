"""Admit the nodes, run one experiment, and exit with its status."""

import os
import shlex
import sys
import tempfile
from pathlib import Path

from flwr_sepal.errors import RunError, SetupError
from flwr_sepal.lab.config_files import read_experiment
from flwr_sepal.lab.preflight import check
from flwr_sepal.lab.processes import Supervisor
from flwr_sepal.lab.resuming import claim_folder
from flwr_sepal.lab.settings import Settings
from services.enrolment import collect
from services.superlink import SuperLink

_DEFAULTS = {"timeout": 600.0, "data-dir": "/sepal/data"}


def main() -> None:
    replicas = {role: _count(f"SEPAL_{role.upper()}") for role in ("honest", "malicious")}
    keys = {path.stem: path.read_bytes() for path in sorted(Path("sites").glob("*.pub"))}
    settings = _settings(sum(replicas.values()) + len(keys), replicas["malicious"])
    local = collect(replicas, settings.timeout)
    if taken := sorted(keys.keys() & local.keys()):
        raise SetupError(f"{taken[0]}.pub has the name of one of this host's nodes; rename it")
    keys |= local
    with Supervisor() as supervisor:
        link, admitted = SuperLink(supervisor, supervisor.scratch()), {}
        for name, key in keys.items():
            try:
                admitted[node := link.register(key)] = name
                print(f"Sepal admitted {name} as node {node}")
            except RunError as error:
                print(f"Sepal left out {name}: {error}")
        if len(admitted) < settings.sampled:
            raise RunError(
                f"only {len(admitted)} of {settings.nodes} nodes showed a valid key in "
                f"{settings.timeout:g} s; see their logs, lower per-round, or raise timeout"
            )
        Path(tempfile.gettempdir(), "admitted").touch()  # for the health check
        link.run(settings.model_copy(update={"names": admitted}))
    print(f"Sepal finished {os.path.relpath(settings.out)}")


def _count(variable: str) -> int:
    if not (text := os.environ.get(variable, "0")).isdecimal():
        raise SetupError(f"{variable}={text!r} is no number of nodes")
    return int(text)


def _settings(nodes: int, malicious: int) -> Settings:
    asked = read_experiment(shlex.split(os.environ.get("SEPAL_SETTINGS", "")))
    values = _DEFAULTS | ({} if malicious else {"attack": "none"}) | asked
    values |= {"clients": nodes, "attackers": malicious}
    settings, runs = check(values).fitted(), Path("runs").resolve()
    out = claim_folder(settings.out, settings.resume).path
    for key, path in (("out", out), ("folder", Path(settings.folder or out))):
        if runs not in path.parents:
            raise SetupError(f"{key}={path} would not reach the host; name a folder under runs/")
    if settings.names:
        raise SetupError("names cannot be set here; each site has the name of its .pub file")
    if not os.access(runs, os.W_OK):
        raise SetupError(
            f"user {os.getuid()} cannot write to the results folder; "
            "set SEPAL_USER to its owner's UID:GID, or SEPAL_RUNS to another folder"
        )
    return settings.model_copy(update={"out": str(out)})


if __name__ == "__main__":
    try:
        main()
    except (SetupError, RunError) as failure:
        print(f"Sepal failed: {failure}", file=sys.stderr)
        sys.exit(2 if isinstance(failure, SetupError) else 1)
