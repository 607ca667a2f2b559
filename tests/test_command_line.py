"""What the `sepal` command answers, and what it leaves behind."""

import os
import re
import signal
import subprocess
import sys
import time
import uuid
from importlib.metadata import version

import psutil
import pytest
from test_runtime import SEPAL, survivors
from typer.testing import CliRunner

from flwr_sepal import SetupError, cli
from flwr_sepal.lab import Settings, launch
from flwr_sepal.lab.config_files import parse_pairs
from flwr_sepal.lab.processes import Supervisor

SLEEP = [sys.executable, "-c", "import time; time.sleep(120)"]


def sepal(*arguments):
    return CliRunner().invoke(cli.app, arguments, catch_exceptions=False)


def test_version():
    assert sepal("--version").output.startswith(f"sepal {version('flwr-sepal')} (Flower ")


def test_the_help_shows_true_defaults_and_a_valid_example():
    keys, example = sepal("run", "--help").output.split("Example:")
    shown = parse_pairs(re.findall(r"[a-z-]+=[a-z0-9-]+", keys))
    assert {"dataset", "defense", "attack", "rounds"} <= set(shown)
    assert Settings.parse(shown) == Settings()
    assert Settings.parse(parse_pairs(re.findall(r"[a-z]+=\w+", example))).rounds == 5


@pytest.mark.parametrize(
    ("typed", "answer"),
    [
        ("run --rounds 2", "write rounds=2"),
        ("run seed=1 --rounds=2 --out x", "write rounds=2"),
        ("run --round 2", "write rounds=2"),
        ("run --per_round --resume", "write per-round=VALUE"),
        ("run --trigger-row -1", "write trigger-row=-1"),
        ("run --defense-options.steps 3", "write defense-options.steps=3"),
        ("run rounds 2", "write rounds=VALUE, without spaces"),
        ("sweep standard --seeds [1,2]", "write 'seeds=[1,2]'"),
    ],
)
def test_a_setting_typed_as_an_option_is_answered_with_its_pair(typed, answer):
    with pytest.raises(SetupError, match=re.escape(answer) + "$"):
        sepal(*typed.split())


def test_a_mistyped_option_is_still_one():
    assert "--resume" in sepal("run", "--resum").output


@pytest.mark.parametrize("command", ["run", "sweep standard"])
def test_without_ray_nothing_starts(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(launch, "find_spec", lambda _: None)
    with pytest.raises(SetupError, match=r"Ray, which is not installed.*Python 3\.14"):
        sepal(*command.split())
    assert not list(tmp_path.iterdir())


def capped(tmp_path, *arguments):
    """Run the command with 5 s of CPU time and 1 GiB of memory."""
    resource = pytest.importorskip("resource")

    def cap():
        resource.setrlimit(resource.RLIMIT_CPU, (5, 5))
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))

    options = {"cwd": tmp_path, "capture_output": True, "text": True, "preexec_fn": cap}
    return subprocess.run([*SEPAL, *arguments], **options)


def doubling(first, template):
    return f"a0: &a0 {first}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {template.format(f'*a{n}')}\n" for n in range(25)
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (doubling("[1]", "[{0}, {0}, {0}]"), "50,000 values"),
        (doubling("{k: 1}", "{{<<: [{0}, {0}, {0}]}}"), "50,000 values"),
        (f"a: &a {'x' * 100_000}\nb: [{'*a,' * 20_000}]", "1 MiB"),
        ("a: &a {b: *a}", "refers to itself"),
        ("a: &a [[*a]]", "refers to itself"),
        ("a: " + "[" * 100_000, "32 levels"),
        (doubling("1", "[[{0}]]"), "32 levels"),
        ("a: !!bool 7", "does not fit its YAML type"),
    ],
    ids=range(8),
)
def test_a_hostile_file_gets_a_quick_refusal_of_one_line(tmp_path, text, cause):
    (tmp_path / "e.yaml").write_text(text)
    done = capped(tmp_path, "run", "e.yaml")
    (line,) = done.stderr.splitlines()
    assert (done.returncode, cause in line) == (2, True)


def test_an_endless_file_is_not_read_to_its_end(tmp_path):
    assert "1 MiB" in capped(tmp_path, "run", "/dev/zero").stderr


def test_an_interrupt_just_after_a_child_has_started_ends_it(monkeypatch):
    started, popen = [], subprocess.Popen

    def interrupted(*arguments, **options):
        started.append(psutil.Process(popen(*arguments, **options).pid))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), Supervisor() as supervisor:  # noqa: PT012
        monkeypatch.setattr(subprocess, "Popen", interrupted)
        supervisor.start(SLEEP)
    assert not started[0].is_running()


KILLED_BEFORE_ADOPTING = f"""
import os, sys
from flwr_sepal.lab.processes import Supervisor

with Supervisor() as supervisor:
    (supervisor.scratch(sys.argv[1]) / "file").touch()
    supervisor._adopt = lambda _: os.kill(os.getpid(), 9)
    supervisor.start({SLEEP})
"""


def test_kill_9_just_after_a_child_has_started_leaves_no_process_or_folder(tmp_path):
    mark = str(uuid.uuid4())
    command = [sys.executable, "-c", KILLED_BEFORE_ADOPTING, tmp_path]
    assert subprocess.run(command, env=os.environ | {"MARK": mark}).returncode == -9
    for _ in range(100):
        if survivors(mark):
            time.sleep(0.2)
    assert (survivors(mark), list(tmp_path.iterdir())) == ([], [])


@pytest.mark.parametrize(("prefix", "status"), [(["nohup"], 0), ([], 130)])
def test_a_hang_up_stops_the_command_unless_under_nohup(prefix, status):
    code = (
        "import signal; from flwr_sepal import cli; "
        "cli.app.command('wait')(lambda: signal.raise_signal(signal.SIGHUP)); cli.main()"
    )
    done = subprocess.run(
        [*prefix, sys.executable, "-c", code, "wait"],
        capture_output=True,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    )
    assert done.returncode == status
