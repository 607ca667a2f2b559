import struct
import urllib.error
import zipfile

import numpy as np
import pytest
import scipy.io
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from flwr_sepal import SetupError
from flwr_sepal.data.datasets import load_dataset
from flwr_sepal.data.partition import partition
from flwr_sepal.models import MODELS
from flwr_sepal.nn.images import Examples

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 5, 7, 3), dtype=np.uint8)
LABELS = np.array([0, 1, 2, 0, 1, 2])


def saved(tmp_path, images=IMAGES, labels=LABELS):
    np.savez(tmp_path / "d.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    return load_dataset(str(tmp_path / "d.npz"), "")


def test_the_sample_is_balanced(fashion):
    assert (fashion.shape, fashion.classes) == ((1, 28, 28), 10)
    assert fashion.train.labels.bincount().tolist() == [800] * 10
    assert fashion.test.labels.bincount().tolist() == [200] * 10


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        (IMAGES.transpose(0, 3, 1, 2), LABELS[:, None]),
        (IMAGES / 255, LABELS + 1),
        ((IMAGES / 255).astype("f2"), np.eye(3)[LABELS]),
        (IMAGES, np.array([b"9", b"10", b"11"])[LABELS]),
        (IMAGES.astype("f4"), LABELS.astype("f4")),
        (IMAGES.astype("i8"), np.array(["a", "b", "c"])[LABELS]),
    ],
)
def test_an_npz_reads_the_same_however_it_was_saved(tmp_path, images, labels):
    train = saved(tmp_path, images, labels).train
    assert np.array_equal(train.images, IMAGES.transpose(0, 3, 1, 2))
    assert train.labels.tolist() == LABELS.tolist()


@pytest.mark.parametrize(
    ("images", "labels", "cause"),
    [
        (IMAGES / 128 - 1, LABELS, "without normalization"),
        (IMAGES * np.nan, LABELS, "runs from nan"),
        (IMAGES.reshape(6, -1), LABELS, "images, height, width"),
        (np.zeros((6, 300, 300), "u1"), LABELS, "4 to 256 pixels"),
        (IMAGES, np.ones((6, 3)), "one label for each"),
        (IMAGES, LABELS * 0, "1 classes"),
        (IMAGES, LABELS.astype(object), "plain arrays"),
    ],
)
def test_an_unusable_npz_is_refused_with_its_cause(tmp_path, images, labels, cause):
    with pytest.raises(SetupError, match=cause):
        saved(tmp_path, images, labels)


def test_missing_arrays_files_and_names_are_named(tmp_path):
    np.savez(tmp_path / "d.npz", pictures=IMAGES)
    for name, cause in [
        (str(tmp_path / "d.npz"), "but holds pictures"),
        (str(tmp_path / "none.npz"), "no file"),
        ("cifar-10", "did you mean 'cifar10'"),
    ]:
        with pytest.raises(SetupError, match=cause):
            load_dataset(name, "")


def test_an_oversized_npz_is_refused_by_its_header(tmp_path):
    header = {"descr": "|u1", "fortran_order": False, "shape": (10**8, 28, 28)}
    with zipfile.ZipFile(tmp_path / "d.npz", "w") as archive:
        for key in ("x", "y"):
            with archive.open(f"{key}.npy", "w") as member:
                np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(SetupError, match="over the limit of 4"):
        load_dataset(str(tmp_path / "d.npz"), "")


@pytest.fixture
def no_network(monkeypatch):
    def refuse(*args, **kwargs):
        raise urllib.error.URLError("no network in tests")

    monkeypatch.setattr("urllib.request.urlopen", refuse)


@pytest.mark.usefixtures("no_network")
@pytest.mark.parametrize("name", ["mnist", "fashion-mnist", "cifar10", "cifar100", "svhn"])
def test_a_failed_download_says_what_to_do(name, tmp_path):
    with pytest.raises(SetupError, match=f"{name} is not in .*download failed.*data-dir"):
        load_dataset(name, str(tmp_path))


@pytest.mark.usefixtures("no_network")
def test_mnist_in_its_own_format(tmp_path):
    (raw := tmp_path / "MNIST" / "raw").mkdir(parents=True)
    for split in ("train", "t10k"):
        pixels = struct.pack(">4i", 2051, 6, 5, 7) + IMAGES[..., 0].tobytes()
        (raw / f"{split}-images-idx3-ubyte").write_bytes(pixels)
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2i6B", 2049, 6, *LABELS))
    assert np.array_equal(load_dataset("mnist", str(tmp_path)).test.images[:, 0], IMAGES[..., 0])


@pytest.mark.usefixtures("no_network")
def test_svhn_in_its_own_format_with_digit_0_stored_as_10(tmp_path, monkeypatch):
    monkeypatch.setattr(torchvision.datasets.utils, "check_md5", lambda *args, **kwargs: True)
    stored = {"X": IMAGES.transpose(1, 2, 3, 0), "y": np.where(LABELS, LABELS, 10)[:, None]}
    for split in ("train", "test"):
        scipy.io.savemat(tmp_path / f"{split}_32x32.mat", stored)
    train = load_dataset("svhn", str(tmp_path)).train
    assert np.array_equal(train.images, IMAGES.transpose(0, 3, 1, 2))
    assert train.labels.tolist() == LABELS.tolist()


@given(st.integers(1, 30), st.integers(0, 40), st.none() | st.floats(0.001, 100), st.integers(0, 9))
def test_a_partition_uses_each_example_once_and_starves_nobody(clients, held_out, alpha, seed):
    parts = partition(
        torch.arange(100) % 7, clients=clients, held_out=held_out, alpha=alpha, seed=seed
    )
    assert sorted(torch.cat([parts.server, *parts.clients]).tolist()) == list(range(100))
    assert len(parts.server) == held_out
    assert min(map(len, parts.clients)) >= 2


def test_a_smaller_alpha_is_more_uneven():
    labels = torch.arange(5000) % 10

    def top_class_share(alpha):
        parts = partition(labels, clients=10, held_out=0, alpha=alpha, seed=0).clients
        return np.mean([labels[part].bincount().max() / len(part) for part in parts])

    assert top_class_share(0.1) > 0.5 > top_class_share(1) > 0.2 > top_class_share(None)


@given(st.integers(2, 70), st.integers(2, 40))
def test_batches_cover_the_data_and_none_is_a_lone_image(count, size):
    batches = list(Examples(torch.zeros(count, 1, 1, 1), torch.arange(count)).batches(size))
    assert sorted(torch.cat([batch.labels for batch in batches]).tolist()) == list(range(count))
    assert all(2 <= len(batch) <= max(size, 3) for batch in batches)


@pytest.mark.parametrize("name", MODELS)
def test_models_fit_any_shape(name):
    height = 17 if name == "lenet" else 9
    assert MODELS[name]((1, height, 28), 7)(torch.rand(2, 1, height, 28)).shape == (2, 7)


def test_lenet_refuses_images_that_are_too_small_for_it():
    with pytest.raises(SetupError, match="16 pixels"):
        MODELS["lenet"]((1, 9, 28), 7)


def test_resnet18_has_the_usual_size():
    assert sum(p.numel() for p in MODELS["resnet18"]((3, 32, 32), 10).parameters()) == 11_173_962
