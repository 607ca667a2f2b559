"""A run's keys change with the code and the data that decide its result, and with nothing else."""

import inspect
import os
import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from helpers import ROOT
from PIL import Image

import flwr_sepal
from client_app.catalog import CATALOG
from flwr_sepal.lab import Settings, Task
from flwr_sepal.lab.provenance import Provenance

RUNS = {
    "krum": Settings(defense="krum", attack="poison"),
    "sepal": Settings(defense="sepal", attack="poison"),
    "suda": Settings(defense="suda", attack="a3fl"),
}


def keys(runs):
    provenance = Provenance(app=ROOT)
    return {name: provenance.code(settings) for name, settings in runs.items()}


@contextmanager
def as_if_edited(file):
    read = Path.read_bytes
    with mock.patch.object(Path, "read_bytes", lambda p: read(p) + b"\nx = 1" * p.samefile(file)):
        yield


@pytest.mark.parametrize(
    ("file", "changed"),
    [
        ("strategies/krum.py", {"krum"}),
        (inspect.getsourcefile(flwr_sepal.Sepal), {"sepal"}),
        ("flwr_sepal/defense/standing.py", {"sepal"}),
        ("flwr_sepal/methods/suda/masks.py", {"suda"}),
        ("attacks/a3fl.py", {"suda"}),
        ("attacks/triggers.py", set(RUNS)),
        ("flwr_sepal/models.py", set(RUNS)),
        ("flwr_sepal/data/partition.py", set(RUNS)),
        ("flwr_sepal/defense/screening.py", set(RUNS)),
        ("client_app/training.py", set(RUNS)),
        ("server_app/scoring.py", set(RUNS)),
        ("strategies/flame.py", set()),
        ("strategies/__init__.py", set()),
        ("flwr_sepal/report/pages.py", set()),
        ("flwr_sepal/lab/sweeps/runner.py", set()),
        ("flwr_sepal/cli.py", set()),
        ("flwr_sepal/lab/provenance.py", set()),
    ],
    ids=lambda value: Path(value).name if isinstance(value, str) else "",
)
def test_an_edit_changes_the_keys_of_the_runs_that_use_it(file, changed):
    before = keys(RUNS)
    with as_if_edited(ROOT / file):
        assert {name for name, key in keys(RUNS).items() if key != before[name]} == changed


def test_the_app_and_the_library_agree_on_a_key():
    for settings in RUNS.values():
        assert Provenance(CATALOG, ROOT).code(settings) == Provenance().code(settings)


@pytest.mark.parametrize(
    ("key", "code"),
    [
        ("defense", "class Own(flwr_sepal.Defense): pass"),
        ("attack", "class Own(flwr_sepal.Attack): pass"),
        ("trigger", "class Own(flwr_sepal.Trigger): pass"),
        ("model", "Own = functools.partial(print)"),
    ],
)
def test_a_users_file_counts_with_its_neighbours_but_not_its_comments(tmp_path, key, code):
    files = tmp_path / "attacks.py", tmp_path / f"near_{key}.py"
    files[0].write_text(f"import functools, flwr_sepal, near_{key}\n{code}\n")
    files[1].write_text("")
    settings = Settings.parse({key: f"{files[0]}:Own"})
    for file in files:
        before = Provenance().code(settings)
        file.write_text(file.read_text() + "# a remark\n")
        assert Provenance().code(settings) == before
        file.write_text(file.read_text() + "size = 2\n")
        assert Provenance().code(settings) != before


def data_key(path):
    return Provenance.data(Task(Settings(dataset=str(path))))


def test_data_counts_by_its_content_whatever_its_time_or_place(tiny_data, tmp_path):
    copy, before = shutil.copy(tiny_data, tmp_path), data_key(tiny_data)
    assert data_key(copy) == before
    with np.load(tiny_data) as file:
        arrays = dict(file)
    arrays["y_test"][0] ^= 1
    np.savez(copy, **arrays)
    os.utime(copy, (0, 0))
    assert data_key(copy) != before


def test_one_pixel_of_an_image_folder_counts(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(10, 8, 8), dtype=np.uint8)

    def save():
        for number, image in enumerate(pixels):
            (folder := tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
            Image.fromarray(image).save(folder / f"{number}.png")
        return data_key(tmp_path)

    before = save()
    assert save() == before
    pixels[3, 4, 4] ^= 1
    assert save() != before
