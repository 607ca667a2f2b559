"""Users' image folders and models, as people really save them."""

import sys
import unicodedata

import numpy as np
import pytest
import torch
from helpers import run, tiny_settings
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from client_app.app import app as client_app
from flwr_sepal import SetupError
from flwr_sepal.data.datasets import Layout, load_dataset, load_own_data
from flwr_sepal.data.splits import class_name, in_order
from flwr_sepal.factories import Factory
from flwr_sepal.flower.local import LocalGrid
from flwr_sepal.lab import check
from flwr_sepal.lab.config_files import read_experiment
from flwr_sepal.lab.stored_settings import stored_settings
from flwr_sepal.lab.task import Task
from flwr_sepal.models import build_model

GREY = np.random.default_rng(0).integers(0, 256, (8, 6), dtype=np.uint8)
NET = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self, num_classes=10):
        super().__init__(nn.Flatten(), nn.LazyLinear(num_classes), nn.Softmax(1))

def fixed():
    return nn.Sequential(nn.Flatten(), nn.Linear(196, 10))

instance, number = fixed(), lambda: 3
"""


def save(path, image=GREY, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)


def folder_of(path, names=("a", "b"), splits=("train", "test")):
    for split in splits:
        for name in names:
            save(path / split / name / "0.png")
    return str(path)


@pytest.fixture
def net(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own_net.py").write_text(NET)
    yield tmp_path / "own_net.py"
    sys.modules.pop("own_net", None)


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return np.rot90(GREY).copy(), {"exif": exif}


@pytest.mark.parametrize(
    ("name", "image", "options"),
    [
        ("x.PNG", Image.fromarray(GREY).convert("RGB"), {}),
        ("x.png", Image.fromarray(GREY).convert("RGBA"), {}),
        ("x.png", Image.fromarray(GREY).convert("LA"), {}),
        ("x.Gif", Image.fromarray(GREY).convert("P"), {}),
        ("deeper/x.BMP", GREY, {}),
        ("x.tiff", Image.fromarray(GREY).convert("CMYK"), {}),
        ("x.png", GREY.astype(np.uint16) * 257, {}),
        ("x.png", *turned()),
    ],
)
def test_an_image_reads_the_same_in_any_mode(tmp_path, name, image, options):
    save(tmp_path / "train" / "a" / name, image, **options)
    images = load_dataset(folder_of(tmp_path), "").train.images
    assert np.array_equal(images, np.tile(GREY, (3, 1, 1, 1)))


def test_stray_files_are_skipped_and_odd_sizes_resized(tmp_path):
    folder_of(tmp_path, splits=("Train", "VAL"))
    for stray in ("README", "Train/a/Thumbs.db", "Train/a/._0.png", "Train/docs/x.txt"):
        (tmp_path / stray).parent.mkdir(exist_ok=True)
        (tmp_path / stray).write_text("no image")
    for stray in (
        "preview.png",
        "__MACOSX/a/0.png",
        "Train/.ipynb_checkpoints/0.png",
        "test/1.png",
    ):
        save(tmp_path / stray)
    save(tmp_path / "Train/b/large.JPG", Image.new("RGB", (300, 500), "red"))
    dataset = load_dataset(str(tmp_path), "")
    assert (dataset.names, dataset.shape, len(dataset.test)) == (("a", "b"), (3, 8, 6), 2)
    assert dataset.train.images[2, :, 0, 0].tolist() == pytest.approx([255, 0, 0], abs=2)
    assert load_dataset(str(tmp_path), "", 5).shape == (3, 5, 5)


def test_class_names_match_however_a_system_spells_them(tmp_path):
    names = ["Crème", "猫"]
    folder_of(tmp_path, names, ["train"])
    folder_of(tmp_path, [unicodedata.normalize("NFD", name) for name in names], ["test"])
    dataset = load_dataset(str(tmp_path), "")
    assert (dataset.names, dataset.test.labels.tolist()) == (tuple(names), [0, 1])


@given(st.sets(st.integers(-5, 2000), min_size=1), st.sampled_from(["{}", "{:04}", " {} "]))
def test_numbered_classes_keep_their_order(numbers, spelling):
    names = in_order(class_name(spelling.format(number)) for number in numbers)
    assert (
        names == in_order(map(class_name, map(float, numbers))) == tuple(map(str, sorted(numbers)))
    )


def test_without_a_test_split_a_fifth_of_each_class_is_set_aside(tmp_path):
    for number in range(30):
        save(tmp_path / "ab"[number < 10] / f"{number}.png", np.full((4, 4), number, np.uint8))
    dataset = load_dataset(str(tmp_path), "")
    assert dataset.test.labels.bincount().tolist() == [4, 2]
    both = torch.cat([dataset.train.images, dataset.test.images])
    assert sorted(both[:, 0, 0, 0].tolist()) == list(range(30))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (
            lambda path: (path / "train/a/cut.jpg").write_bytes(b"\xff\xd8"),
            "cut.jpg cannot be read",
        ),
        (lambda path: (path / "train/a/p.HEIC").write_bytes(b"x"), "save it as PNG or JPEG"),
        (lambda path: save(path / "test/A/0.png"), r"\['A'\] are not among"),
        (
            lambda path: [save(path / f"train/a/{n}.png", GREY.repeat(50, 0)) for n in "1234567"],
            "400x6.*set image-size",
        ),
    ],
)
def test_an_unusable_folder_is_refused_with_its_cause(tmp_path, spoil, cause):
    folder_of(tmp_path)
    spoil(tmp_path)
    with pytest.raises(SetupError, match=cause):
        load_dataset(str(tmp_path), "")


def test_a_folder_without_classes_is_refused(tmp_path):
    save(tmp_path / "0.png")
    with pytest.raises(SetupError, match="give each class a subfolder"):
        load_dataset(str(tmp_path), "")


def test_a_site_with_some_classes_gets_the_servers_labels_and_shape(tmp_path):
    layout = Layout((3, 4, 4), ("a", "b", "c"))
    dataset = load_own_data(folder_of(tmp_path, ["c"], [""]), "", layout)
    assert (dataset.train.labels.tolist(), dataset.layout) == ([2], layout)
    with pytest.raises(SetupError, match="not among those of the server"):
        load_own_data(folder_of(tmp_path, ["d"], [""]), "", layout)


def test_a_node_trains_on_its_own_folder(tiny_data, tmp_path, monkeypatch):
    for number in range(6):
        save(tmp_path / "site" / "13"[number % 2] / f"{number}.png")
    start = LocalGrid.__init__

    def with_site(self, app, nodes, config):
        start(self, client_app, nodes, config)
        next(iter(self.contexts.values())).node_config["data"] = str(tmp_path / "site")

    monkeypatch.setattr(LocalGrid, "__init__", with_site)
    (row,) = run(tiny_data, tmp_path / "run", rounds=1, attack="none").rounds()
    assert [verdict["accepted"] for verdict in row["verdicts"]] == [True] * 4


@pytest.mark.parametrize("spelling", ["own_net:Net", "own_net.py:Net", "./own_net.py: Net"])
def test_paths_in_a_file_start_at_its_folder(net, tmp_path, spelling):
    (tmp_path / "pictures").mkdir()
    (tmp_path / "e.yaml").write_text(f"dataset: pictures\nmodel: '{spelling}'")
    values = read_experiment([str(tmp_path / "e.yaml")])
    assert values == {"dataset": str(tmp_path / "pictures"), "model": f"{tmp_path}/own_net:Net"}


def test_an_installed_factory_stays_as_it_is(tmp_path):
    assert str(Factory.parse("flwr_sepal.models:cnn", tmp_path)) == "flwr_sepal.models:cnn"
    assert build_model("flwr_sepal.models:cnn", (1, 8, 8), 3)(torch.rand(2, 1, 8, 8)).shape == (
        2,
        3,
    )


def test_a_model_that_returns_probabilities_learns_under_the_default_defense(net, tiny_data):
    folder = run(tiny_data, net.parent / "run", model=f"{net}:Net", defense="sepal", attack="none")
    assert folder.rounds()[-1]["main_accuracy"] > 60
    first, second = (Task(stored_settings(folder)).initial_model()[1].weight for _ in range(2))
    assert torch.equal(first, second)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("{}:fixed", "10 outputs, and the data 4 classes"),
        ("{}:instance", "no function or class instance"),
        ("{}:Missing", "no function or class Missing"),
        ("{}:number", "not a torch.nn.Module"),
        ("{}:Net()", "must have the form"),
        ("absent.py:Net", "there is no module absent"),
        ("absent:Net", "No module named"),
        ("torch.nn:Linear", "may take no arguments"),
        ("resnet-18", "did you mean 'resnet18'"),
    ],
)
def test_an_unusable_model_is_refused_before_round_1(net, tiny_data, name, cause):
    with pytest.raises(SetupError, match=cause):
        check(tiny_settings(tiny_data, model=name.format(net)))
