"""Pixels come out upright and on one scale, in whatever depth they were saved."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from flwr_sepal import SetupError
from flwr_sepal.data.datasets import load_dataset

BRIGHT = np.random.default_rng(0).integers(0, 256, (8, 6), dtype=np.uint8)
BRIGHT[0, 0] = 255
PAIR = np.stack([BRIGHT, BRIGHT // 32])
STORED_TURNED = {  # EXIF orientation: how the upright image lies in the file
    1: lambda image: image,
    2: np.fliplr,
    3: lambda image: np.rot90(image, 2),
    4: np.flipud,
    5: np.transpose,
    6: np.rot90,
    7: lambda image: np.rot90(image, 2).T,
    8: lambda image: np.rot90(image, -1),
}


def read(root, images, suffix="png", **options):
    """Save each image as a class of its own, and return the data set."""
    for number, image in enumerate(images):
        (root / str(number)).mkdir(exist_ok=True)
        Image.fromarray(image).save(root / str(number) / f"0.{suffix}", **options)
    return load_dataset(str(root), "")


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize(("suffix", "dtype"), [("png", "u2"), ("tif", ">u2"), ("tif", "i4")])
def test_deep_images_share_one_scale_so_a_dark_one_stays_dark(tmp_path, bits, suffix, dtype):
    dataset = read(tmp_path, np.rint(PAIR / 255 * (2**bits - 1)).astype(dtype), suffix)
    assert np.array_equal(dataset.train.images[:, 0], PAIR)
    assert (f"{2**bits - 1:,} is read as white" in dataset.describe()) == (bits > 8)


def test_bytes_beside_deep_images_keep_their_own_scale(tmp_path):
    dataset = read(tmp_path, [np.rint(BRIGHT / 255 * 4095).astype("u2"), BRIGHT])
    assert np.array_equal(dataset.train.images[:, 0], [BRIGHT, BRIGHT])


@pytest.mark.parametrize("dtype", ["?", "u1", "u2"])
def test_zeros_and_ones_are_black_and_white(tmp_path, dtype):
    ones = np.stack([BRIGHT > 99, BRIGHT > 255])
    np.savez(tmp_path / "d.npz", x=ones.astype(dtype), y=[0, 1])
    for dataset in (read(tmp_path, ones.astype(dtype)), load_dataset(str(tmp_path / "d.npz"), "")):
        assert np.array_equal(dataset.train.images[:, 0], ones * 255)


def test_dark_bytes_are_kept_and_called_dark(tmp_path):
    dataset = read(tmp_path, PAIR // 16)
    assert np.array_equal(dataset.train.images[:, 0], PAIR // 16)
    assert "(nearly black)" in dataset.describe()


def test_splits_on_different_scales_are_refused(tmp_path):
    np.savez(tmp_path / "d.npz", x=PAIR, y=[0, 1], x_test=PAIR // 128, y_test=[0, 1])
    with pytest.raises(SetupError, match="reach 255 but the test pixels 1"):
        load_dataset(str(tmp_path / "d.npz"), "")


def test_floats_are_converted_in_batches_without_a_seam(tmp_path, monkeypatch):
    monkeypatch.setattr("flwr_sepal.data.arrays._BATCH", 3 * BRIGHT.size)
    images = np.concatenate([PAIR, PAIR[::-1]])
    np.savez(tmp_path / "d.npz", x=np.asfortranarray(images / 255), y=[0, 1, 0, 1])
    assert np.array_equal(load_dataset(str(tmp_path / "d.npz"), "").train.images[:, 0], images)


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (BRIGHT.astype("i4") - 1024, "to -769, outside 0..65535"),
        (BRIGHT.astype("i4") * 1000, "to 255000, outside 0..65535"),
        (BRIGHT.astype("f4"), "floats"),
        (np.dstack([BRIGHT | 255, BRIGHT]), "blank once transparency becomes white"),
    ],
)
def test_pixels_that_bytes_would_lose_are_refused(tmp_path, image, cause):
    with pytest.raises(SetupError, match=cause):
        read(tmp_path, [image, image], "tif")


def deep_colour_png(pixels):
    """Pillow cannot write one."""
    chunks = [
        b"IHDR" + struct.pack(">2I5B", *pixels.shape[::-1], 16, 2, 0, 0, 0),
        b"IDAT"
        + zlib.compress(b"".join(b"\0" + r.repeat(3).astype(">u2").tobytes() for r in pixels)),
        b"IEND",
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each))
        for each in chunks
    )


def test_deep_colour_is_read_only_if_it_fills_its_bits(tmp_path):
    def saved_times(factor):
        for number, image in enumerate(PAIR.astype("u2") * factor):
            (tmp_path / str(number)).mkdir(exist_ok=True)
            (tmp_path / str(number) / "0.png").write_bytes(deep_colour_png(image))
        return load_dataset(str(tmp_path), "")

    assert np.array_equal(saved_times(257).train.images[:, 0], PAIR)
    with pytest.raises(SetupError, match="14 bits or fewer"):
        saved_times(16)


@pytest.mark.parametrize("orientation", STORED_TURNED)
@pytest.mark.parametrize(
    ("suffix", "options"),
    [("png", {}), ("webp", {"lossless": True}), ("tif", {}), ("tif", {"compression": "tiff_lzw"})],
)
def test_images_are_turned_upright(tmp_path, orientation, suffix, options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = [STORED_TURNED[orientation](image).copy() for image in PAIR]
    dataset = read(tmp_path, stored, suffix, exif=exif, **options)
    assert np.array_equal(dataset.train.images[:, 0], PAIR)


def test_further_frames_are_mentioned(tmp_path):
    dataset = read(tmp_path, PAIR, "tif", save_all=True, append_images=[Image.new("L", (6, 8))])
    assert np.array_equal(dataset.train.images[:, 0], PAIR)
    assert "2 files have several frames" in dataset.describe()
