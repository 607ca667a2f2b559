"""A run that is cut off at any point ends as if it had not been."""

import errno
import json
import os
import shutil
import subprocess
import time
import uuid

import numpy as np
import pytest
import torch
from helpers import ROOT, blocks, run, tiny_settings
from hypothesis import given
from hypothesis import strategies as st
from test_runtime import SEPAL, survivors

from flwr_sepal import Sepal, SetupError
from flwr_sepal.errors import RunError
from flwr_sepal.factories import Factory
from flwr_sepal.lab.preflight import check_run
from flwr_sepal.lab.processes import Supervisor
from flwr_sepal.store import files as storage
from flwr_sepal.store import folder as folders
from flwr_sepal.store.checkpoint import Checkpoint
from flwr_sepal.store.folder import RunFolder
from strategies import DEFENSES


class Crash(BaseException):
    pass


def outcome(folder):
    timeless = ("round", "verdicts", "repair", "main_accuracy", "attack_success_rate")
    rows = [{key: row[key] for key in timeless} for row in folder.rounds()]
    return folder.model_path.read_bytes(), rows


def cut_off(monkeypatch, data, out, after, **settings):
    """Run until the checkpoint of a round has been written."""
    save = Checkpoint.save

    def save_and_crash(self, state):
        save(self, state)
        if state["round"] == after:
            raise Crash

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "save", save_and_crash)
        with pytest.raises(Crash):
            run(data, out, **settings)


@pytest.mark.parametrize("defense", DEFENSES)
def test_every_defense_resumes_to_the_same_result(tiny_data, tmp_path, monkeypatch, defense):
    settings = {"defense": defense, "rounds": 3, "clients": 5, "per_round": 4}
    if defense == "baffle":
        settings |= {"rounds": 6, "defense_options": {"warm-up": 4}}
    cut_off(monkeypatch, tiny_data, tmp_path / "cut", settings["rounds"] - 1, **settings)
    resumed = run(tiny_data, tmp_path / "cut", resume=True, **settings)
    assert outcome(resumed) == outcome(run(tiny_data, tmp_path / "whole", **settings))
    assert not resumed.checkpoint_path.exists()


@pytest.mark.parametrize("attack", ["a3fl", "sleeper"])
def test_convictions_and_attackers_memory_survive(tmp_path, monkeypatch, attack):
    settings = {"defense": "sepal", "clients": 12, "per_round": 5, "attackers": 8, "rounds": 7}
    settings |= {"attack": attack, "poison_ratio": 0.3}
    if attack == "sleeper":
        settings["attack_options"] = {"patience": 1}
    cut_off(monkeypatch, "fashion-mnist-sample", tmp_path / "cut", 6, **settings)
    assert RunFolder(tmp_path / "cut").rounds()[-1]["repair"]["excluded"]
    resumed = run("fashion-mnist-sample", tmp_path / "cut", resume=True, **settings)
    assert outcome(resumed) == outcome(run("fashion-mnist-sample", tmp_path / "whole", **settings))


@pytest.mark.parametrize("failure", [Crash(), OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))])
def test_a_crash_or_a_full_disk_in_the_middle_of_any_write(
    tiny_data, tmp_path, monkeypatch, failure
):
    whole, write = outcome(run(tiny_data, tmp_path / "whole")), storage.write_durably
    for fatal in range(10):  # the settings and the log; three writes a round; model and summary
        writes = iter(range(99))

        def tear(path, data, mode="wb", writes=writes, fatal=fatal):
            torn = next(writes) == fatal
            write(path, data[: len(data) // 2] if torn else data, mode)
            if torn:
                raise failure

        with monkeypatch.context() as patch:
            for module in (storage, folders):
                patch.setattr(module, "write_durably", tear)
            with pytest.raises((Crash, RunError, OSError)):
                run(tiny_data, tmp_path / str(fatal))
        began = (tmp_path / str(fatal) / "config.yaml").exists()
        assert outcome(run(tiny_data, tmp_path / str(fatal), resume=began)) == whole


def test_changes_are_refused_by_name_and_nothing_is_overwritten(tiny_data, tmp_path, monkeypatch):
    data, out = str(shutil.copy(tiny_data, tmp_path)), tmp_path / "run"
    cut_off(monkeypatch, data, out, 1, defense="sepal")
    with pytest.raises(SetupError, match="resume it"):
        run(data, out, defense="sepal")
    with pytest.raises(SetupError, match=r"(?s)defense-options.clip=2.0 differs.*seed=5 differs"):
        run(data, out, resume=True, defense="sepal", seed=5, defense_options={"clip": 2})
    with np.load(tiny_data) as file:
        np.savez(data, **{key: file[key][::-1] for key in file})
    with pytest.raises(SetupError, match="has changed since"):
        run(data, out, resume=True, defense="sepal")
    shutil.copy(tiny_data, data)
    monkeypatch.setattr(folders, "_LOCK_SECONDS", 0)
    with RunFolder(out).writing(), pytest.raises(SetupError, match="still running"):
        run(data, out, resume=True, defense="sepal")
    before = outcome(run(data, out, resume=True, defense="sepal"))
    for resume in (False, True):
        with pytest.raises(SetupError, match="finished run"):
            run(data, out, resume=resume, defense="sepal")
    assert outcome(RunFolder(out)) == before


@pytest.mark.parametrize(
    ("left", "cause"), [([], "does not exist"), (["flower.log"], "no run began")]
)
def test_resuming_where_no_run_began_starts_none(tiny_data, tmp_path, left, cause):
    out = tmp_path / "run"
    for name in left:
        out.mkdir()
        (out / name).touch()
    with pytest.raises(SetupError, match=cause):
        check_run({"out": str(out), "resume": True})
    with pytest.raises(SetupError, match=cause):
        run(tiny_data, out, resume=True)
    assert [path.name for path in out.glob("*")] == left


@pytest.mark.parametrize(
    ("key", "name"),
    [("model", "net"), ("attack", "Faint"), ("trigger", "Frame"), ("defense", "DropLongest")],
)
def test_edited_code_is_refused_by_name(tiny_data, tmp_path, monkeypatch, key, name):
    own, neighbour, out = tmp_path / "own.py", tmp_path / f"{key}_parts.py", tmp_path / "run"
    code = f"{blocks('docs/plug-ins.md', 'python')[0]}\nfrom {neighbour.stem} import net\n"
    parts = "from flwr_sepal.models import cnn as net\n"
    own.write_text(code)
    neighbour.write_text(parts)
    settings = {key: str(Factory.parse(f"{own}:{name}", tmp_path))}
    cut_off(monkeypatch, tiny_data, out, 1, **settings)
    for file, original in ((own, code), (neighbour, parts)):
        file.write_text(original + "WIDTH = 2\n")
        with pytest.raises(SetupError, match=f"^{key}=.* has changed since"):
            check_run({"out": str(out), "resume": True})
        with pytest.raises(SetupError, match=f"^{key}=.* has changed since"):
            run(tiny_data, out, resume=True, **settings)
        file.write_text(original + "# a comment changes nothing\n")
    assert len(run(tiny_data, out, resume=True, **settings).rounds()) == 2


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
        lambda inner: (
            st.lists(inner, max_size=3)
            | st.tuples(inner, inner)
            | st.dictionaries(st.sampled_from(["tensor", "pairs", 7, (1, 2**64)]), inner)
        ),
    )
)
def test_plain_values_come_back_as_they_were(tmp_path_factory, value):
    path = tmp_path_factory.getbasetemp() / "plain"
    Checkpoint(path).save(value)
    assert Checkpoint(path).load() == value


def test_a_save_writes_only_what_changed_and_keeps_only_what_is_needed(tmp_path):
    checkpoint, old, edited = Checkpoint(tmp_path / "c"), torch.rand(10_000), torch.zeros(2)
    strided = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
    checkpoint.save([old, edited])
    checkpoint.save([old, edited.add_(1), strided])

    def sizes():
        return sorted(file.stat().st_size for file in checkpoint.path.glob("*.safetensors"))

    assert sizes()[0] < 1000 < old.nbytes < sizes()[1]
    loaded = Checkpoint(checkpoint.path).load()
    assert all(map(torch.equal, loaded, [old, torch.ones(2), strided], strict=True))
    assert loaded[2].stride() == strided.stride()
    checkpoint.save([edited])
    assert len(sizes()) == 1
    assert checkpoint.path.stat().st_mode & 0o077 == 0


def test_a_damaged_or_later_checkpoint_is_named(tmp_path):
    checkpoint = Checkpoint(tmp_path)
    checkpoint.save(torch.ones(3))
    next(tmp_path.glob("*.safetensors")).write_bytes(b"\x80\x04")
    with pytest.raises(SetupError, match="damaged"):
        checkpoint.load()
    (tmp_path / "state.json").write_text(json.dumps({"format-version": 99}))
    with pytest.raises(SetupError, match="format version 99"):
        checkpoint.load()


def test_a_run_stored_in_format_1_resumes(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests" / "stored" / "format-1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    settings = json.loads((tmp_path / "settings.json").read_text())
    stored = RunFolder(tmp_path / "run").rounds()
    judge, chances = Sepal.judge, []

    def noted(defense, round):
        chances.append(defense.preferences([0, 1]))
        return judge(defense, round)

    monkeypatch.setattr(Sepal, "judge", noted)
    resumed = run("data.npz", tmp_path / "run", resume=True, **settings)
    assert resumed.rounds()[:-1] == stored
    assert (stored[-1]["repair"]["convicts"], chances) == ([1], [[1, 0.05]])


def test_kill_9_leaves_no_process_and_resume_needs_only_the_folder(tiny_data, tmp_path):
    settings, mark = {"defense": "sepal", "clients": 3, "rounds": 6}, str(uuid.uuid4())
    pairs = [f"{k}={v}" for k, v in tiny_settings(tiny_data, **settings).items()]
    folder = RunFolder(tmp_path / "run")
    with Supervisor() as supervisor:
        options = {"stdout": subprocess.PIPE, "env": os.environ | {"MARK": mark}}
        command = supervisor.start([*SEPAL, "run", *pairs, "--out", folder.path], **options)
        assert any(line.startswith(b"round") for line in command.stdout)
        supervisor.track()
        command.kill()
        for _ in range(300):
            if not survivors(mark):
                break
            time.sleep(0.1)
        assert not survivors(mark)
        command.communicate()
    assert folder.summary() is None
    subprocess.run([*SEPAL, "run", "--resume", "--out", folder.path], check=True, timeout=400)
    assert outcome(folder) == outcome(run(tiny_data, tmp_path / "whole", **settings))
