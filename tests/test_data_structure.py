"""Which folders and arrays are splits, classes and labels, however they are named."""

import posixpath

import numpy as np
import pytest
from PIL import Image

from flwr_sepal import SetupError
from flwr_sepal.data.datasets import Layout, load_dataset, load_own_data, main_split, read_splits

IMAGES = np.random.default_rng(0).integers(0, 256, (10, 5, 7), dtype=np.uint8)
LABELS = np.arange(10) % 2


def tree(root, folders):
    """Put five images in each of the folders. One that ends in a slash stays empty."""
    for folder in folders.split():
        (root / folder).mkdir(parents=True, exist_ok=True)
        for number in range(0 if folder.endswith("/") else 5):
            Image.fromarray(IMAGES[number]).save(root / folder / f"{number}.png")
    return str(root)


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("train_data", "val_data"),
        ("train", "eval"),
        ("TrainImages", "held-out"),
        ("trainset", "dev"),
        ("train2017", "Val2017"),
        ("archive/pets/train", "archive/pets/test"),
        ("training_data/train", "training_data/test"),
    ],
)
@pytest.mark.parametrize("beside", ["", "predict/predict", "logs/"])
def test_splits_are_found_under_any_usual_name(tmp_path, train, test, beside):
    beside = beside and f"{posixpath.commonpath([train, test]) or '.'}/{beside}"
    dataset = load_dataset(tree(tmp_path, f"{train}/a {train}/b {test}/b {beside}"), "")
    assert dataset.names == ("a", "b")
    assert (dataset.train.labels.tolist(), dataset.test.labels.tolist()) == (
        [0] * 5 + [1] * 5,
        [1] * 5,
    )


@pytest.mark.parametrize(
    ("folders", "names", "counts"),
    [
        ("car bus train", "bus car train", (12, 3)),
        ("car/new bus/old train train/steam", "bus car train", (16, 4)),
        ("train/car train/train/steam train/train/tube", "car train", (12, 3)),
        ("bullet_train freight_train", "bullet_train freight_train", (8, 2)),
        ("valid invalid", "invalid valid", (8, 2)),
        ("a b c bullet_train test_tube", "a b bullet_train c test_tube", (20, 5)),
        ("a/images b/images", "a b", (8, 2)),
        ("a/1 a/2 b/3 b/4", "a b", (16, 4)),
        ("train/a/1 train/a/2 train/b/1 train/b/2", "a b", (16, 4)),
        ("train/a train/b test", "a b", (8, 2)),
        ("train/a train/b val/a val/b test/a backup/a x y", "a b", (10, 5)),
        ("train/a train/b train_augmented/a test/a test/b/", "a b", (10, 5)),
    ],
)
def test_classes_are_told_from_splits(tmp_path, folders, names, counts):
    dataset = load_dataset(tree(tmp_path, folders), "")
    assert (" ".join(dataset.names), (len(dataset.train), len(dataset.test))) == (names, counts)


@pytest.mark.parametrize(
    ("folders", "cause"),
    [
        ("train test", "named like splits but without class folders"),
        ("train/train test/test", "named like splits but without class folders"),
        ("train test/a test/b", "named like splits but without class folders"),
        ("car bus train/steam train/tube", r"could be a split.*class beside \['bus', 'car'\]"),
        ("car/1 bus/2 train/3 train/4", "could be a split"),
        ("a b rest/a rest/b", "rest could be a split"),
        ("lernen/a lernen/b probe/a probe/b", "either level could be the classes"),
        ("site1/a site1/b site2/b site2/c site3/c site3/a", "either level"),
        ("a/train a/test b/train b/test", "either level"),
        ("train/a train/b test_1/a test_2/a", r"\['test_1', 'test_2'\] could be the test split"),
        ("val/a val/b test/a test/b", "no training split"),
        ("a b/ c", r"\['b'\] in .* have no images"),
        ("a/1 a/2 b/", r"\['b'\] in .* have no images"),
        ("train/0 train/1/ train/2 test/0", r"\['1'\] in .* have no images"),
    ],
)
def test_a_doubtful_structure_is_refused_with_its_cause(tmp_path, folders, cause):
    with pytest.raises(SetupError, match=cause):
        load_dataset(tree(tmp_path, folders), "")


@pytest.mark.parametrize("name", ["Thumbs.db", ".gitkeep", "0.tga", "picture"])
def test_a_class_without_readable_images_is_not_dropped(tmp_path, name):
    tree(tmp_path, "a b/ c")
    Image.fromarray(IMAGES[0]).save(tmp_path / "b" / name, "TGA")
    with pytest.raises(SetupError, match=r"\['b'\] in .* have no images"):
        load_dataset(str(tmp_path), "")


def test_an_empty_class_keeps_its_number_where_classes_may_be_missing(tmp_path):
    split = main_split(read_splits(tree(tmp_path, "a b/ c"), ""))
    assert split.describe().splitlines()[1] == "3 classes: 0=a (5), 1=b (0), 2=c (5)"
    assert split.describe(["c", "a"]).splitlines()[1] == "2 classes: 0=c (5), 1=a (5)"


@pytest.mark.parametrize(
    ("folders", "labels"),
    [
        ("car/1 car/2", [1]),
        ("train/steam train/tube", [2]),
        ("bus/1 bus/2 train/1 train/2 other/", [0, 2]),
        ("train/bus train/train test/car", [0, 2]),
        ("training_set/car samples", [1]),
        ("export/car", [1]),
    ],
)
def test_the_servers_classes_settle_a_sites_structure(tmp_path, folders, labels):
    layout = Layout((1, 5, 7), ("bus", "car", "train"))
    site = load_own_data(tree(tmp_path, folders), "", layout)
    assert site.train.labels.unique().tolist() == labels


def test_a_link_back_up_is_refused(tmp_path):
    tree(tmp_path, "a b")
    (tmp_path / "a" / "again").symlink_to(tmp_path)
    with pytest.raises(SetupError, match="again is a link to a folder that contains it"):
        load_dataset(str(tmp_path), "")


def archive(path, keys, **more):
    """Save ten, four and two images with their labels under the keys, in that order."""
    arrays = [each[:count] for count in (10, 4, 2) for each in (IMAGES, LABELS)]
    np.savez(path / "d.npz", **dict(zip(keys.split(), arrays, strict=False)), **more)
    return str(path / "d.npz")


@pytest.mark.parametrize(
    ("keys", "counts"),
    [
        ("x_train y_train x_val y_val", (10, 4)),
        ("train_images train_labels val_images val_labels", (10, 4)),
        ("train_images train_labels val_images val_labels test_images test_labels", (10, 2)),
        ("X y X_valid y_val", (10, 4)),
        ("trainX trainY testX testY", (10, 4)),
        ("train_data train_targets eval_data eval_targets", (10, 4)),
        ("x_train y_train x_train_small y_train_small", (8, 2)),
        ("data target", (8, 2)),
        ("arr_0 arr_1", (8, 2)),
    ],
)
def test_arrays_are_paired_by_their_shapes(tmp_path, keys, counts):
    dataset = load_dataset(archive(tmp_path, keys, mean=IMAGES[:1], names=["a", "b"]), "")
    assert (len(dataset.train), len(dataset.test)) == counts
    assert dataset.names == ("0", "1")


@pytest.mark.parametrize(
    ("keys", "more", "cause"),
    [
        ("x y", {"x2": IMAGES, "y2": LABELS}, "holds x2 beside x"),
        ("x y x2 y2", {}, "holds x2 beside x; if it is the test split"),
        ("x_train y_train x_val y_vla", {}, "holds x_val beside x_train"),
        ("arr_0 arr_1 arr_2 arr_3", {}, "could be the train images"),
        ("x_train y_train x_test", {}, "must hold y_test too"),
        ("data sex", {"age": LABELS}, r"\['sex', 'age'\] could be the labels of data"),
        ("x y x_val", {"y_val": LABELS}, "not one label for each of 4 images"),
        ("x", {"y": IMAGES}, "not one label for each of 10 images"),
    ],
)
def test_doubtful_arrays_are_refused_with_their_cause(tmp_path, keys, more, cause):
    with pytest.raises(SetupError, match=cause):
        load_dataset(archive(tmp_path, keys, **more), "")


def test_the_description_tells_what_was_read_and_what_was_not(tmp_path):
    tree(tmp_path, "train/a train/b\x07 test/a val/a")
    (tmp_path / "labels.csv").write_text("")
    pixels = f"5x7, pixels {IMAGES[:5].min()}..{IMAGES[:5].max()}, mean {IMAGES[:5].mean():.0f}"
    assert load_dataset(str(tmp_path), "").describe().splitlines() == [
        f"train ({tmp_path / 'train'}): 10 grey images of {pixels}",
        f"test ({tmp_path / 'test'}): 5 grey images of {pixels}",
        r"2 classes: 0=a (5 + 5), 1=b\x07 (5 + 0)",
        "images that were not read: 5 in val/",
        "other files that were not read: 1 .csv",
    ]
    described = load_dataset(archive(tmp_path, "x y", masks=IMAGES, ids=LABELS), "").describe()
    assert "test (every fifth image, set aside): 2 grey" in described
    assert described.endswith(
        "2 classes: 0 (4 + 1), 1 (4 + 1)\narrays that were not read: masks, ids"
    )
