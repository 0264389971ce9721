import shutil
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image

from nas_surrogate.dataset.images import load_images

LABELS = np.arange(12) % 3
# Each image's first pixel gives away its index, so that a sample can be checked against its source.
NCHW = np.random.default_rng(0).integers(0, 256, (12, 3, 6, 5), dtype=np.uint8)
NCHW[:, 0, 0, 0] = np.arange(12)
NHWC = NCHW.transpose(0, 2, 3, 1)


def load(source, **options):
    return load_images(str(source), **{"max_images": 100, "max_side": 32, "seed": 0, **options})


def assert_is_sample(images, n_images=12, n_channels=3):
    indices = (images.x[:, 0, 0, 0] * 255).round().astype(int)
    assert len(set(indices)) == n_images
    assert (images.x.dtype, images.y.dtype) == (np.float32, np.int64)
    assert_allclose(images.x, NCHW[indices, :n_channels] / 255, atol=1e-6)
    assert_array_equal(images.y, LABELS[indices])


@pytest.fixture
def npz(tmp_path):
    def write(**arrays):
        np.savez_compressed(tmp_path / "data.npz", **arrays)
        return tmp_path / "data.npz"

    return write


@pytest.fixture
def folder(tmp_path):
    for index, (image, label) in enumerate(zip(NHWC, LABELS, strict=True)):
        (tmp_path / "train" / "abc"[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "train" / "abc"[label] / f"{index}.PNG")
    return tmp_path / "train"


def test_the_default_is_the_digits():
    x, y, classes, *_ = load_images(None, max_images=200, max_side=32, seed=0)
    assert (x.shape, x.min(), x.max()) == ((200, 1, 8, 8), 0, 1)
    assert classes == tuple("0123456789")
    assert set(np.bincount(y)) <= {19, 20, 21}


@pytest.mark.parametrize(
    ("x", "n_channels"),
    [
        (NHWC, 3),
        (NCHW, 3),
        (NHWC / 255, 3),
        (NCHW.astype(">f4"), 3),
        (np.asfortranarray(NHWC), 3),
        (NCHW[:, 0], 1),
        (NCHW[:, :1], 1),
        (NHWC[..., :1], 1),
    ],
)
def test_npz_layouts_and_scales(npz, x, n_channels):
    assert_is_sample(load(npz(x=x, y=LABELS), max_images=6), 6, n_channels)


@pytest.mark.parametrize(
    ("x", "y"),
    [
        ("X", "y"),
        ("x_train", "y_train"),
        ("images", "labels"),
        ("train_images", "train_labels"),
        ("pictures", "kinds"),
    ],
)
def test_npz_keys(npz, x, y):
    assert_is_sample(load(npz(test_images=NHWC[:2], **{x: NHWC, y: LABELS})))


@pytest.mark.parametrize(
    ("arrays", "classes"),
    [
        ({"y": LABELS[:, None]}, "012"),
        ({"y": np.eye(3)[LABELS]}, "012"),
        ({"y": LABELS * 2.0 + 1}, "135"),
        ({"y": np.array(list("abc"))[LABELS]}, "abc"),
        ({"y": np.array([b"a", b"b", b"c"])[LABELS]}, "abc"),
        ({"y": LABELS, "classes": list("zyx")}, "zyx"),
        ({"y": LABELS, "classes": np.array(list("zyx"), dtype=object)}, "012"),
    ],
)
def test_npz_labels(npz, arrays, classes):
    images = load(npz(x=NHWC, **arrays))
    assert_is_sample(images)
    assert images.classes == tuple(classes)


def test_npz_arrays_of_other_names_are_told_by_shape_and_name(npz):
    others = {"test_pics": NHWC * 0, "test_class": LABELS, "train_ids": np.arange(12)}
    assert_is_sample(load(npz(**others, train_pics=NHWC, train_class=LABELS)))


@pytest.mark.parametrize(
    "x",
    [NHWC / 64 - 2, NHWC.astype(np.uint16) * 257, NHWC / 640 - 0.2, NHWC / 16, NHWC / 190],
    ids=["standardised", "16-bit", "centred", "to 16", "brightened"],
)
def test_other_ranges_are_stretched(npz, x):
    assert_is_sample(load(npz(x=x, y=LABELS)))


@pytest.mark.parametrize("top", [1, 255])
def test_overshoot_is_clipped(npz, top):
    x = NHWC / 255
    x[0, 1, 1, :2] = -0.1, 1.1
    assert_allclose(
        load(npz(x=x * top, y=LABELS)).x, load(npz(x=x.clip(0, 1), y=LABELS)).x, atol=1e-6
    )


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"pictures": NHWC, "masks": NHWC, "y": LABELS}, "'pictures'.*x/y"),
        ({"x": NHWC, "y": LABELS[:5]}, "12 images but 5 labels"),
        ({"x": NHWC.reshape(12, -1), "y": LABELS}, r"shape \(12, 90\)"),
        ({"x": np.ones((12, 8, 8, 8)), "y": LABELS}, "up to 4 channels"),
        ({"x": NHWC.astype(object), "y": LABELS}, "object"),
        ({"x": NHWC, "y": LABELS.astype(object)}, "pickled"),
        ({"x": NHWC, "y": np.ones((12, 3))}, "not one-hot"),
        ({"x": NHWC, "y": LABELS / 2}, "label 0.5"),
        ({"x": NHWC, "y": LABELS * 0}, "two or more classes"),
        ({"x": NHWC * np.nan, "y": LABELS}, "NaN"),
    ],
)
def test_bad_npz_contents(npz, arrays, cause):
    with pytest.raises(ValueError, match=rf"data\.npz.*{cause}"):
        load(npz(**arrays))


def test_a_truncated_npz(npz):
    path = npz(x=NHWC, y=LABELS)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(ValueError, match=r"Cannot read .*data\.npz"):
        load(path)


def test_the_sample_is_stratified_shuffled_and_seeded(npz):
    path = npz(x=np.arange(1000.0)[:, None, None], y=np.repeat([0, 1, 2], [745, 250, 5]))
    first, again, other = (load(path, max_images=42, seed=seed) for seed in (0, 0, 1))
    assert np.bincount(first.y).tolist() == [30, 10, 2]
    assert (np.diff(first.y) < 0).any()
    assert_array_equal(first.x, again.x)
    assert set(first.x.ravel()) != set(other.x.ravel())
    with pytest.raises(ValueError, match="3 classes, too many"):
        load(path, max_images=2)


def test_a_large_npz_is_never_held_in_memory(npz):
    x = np.zeros((2000, 100, 100), np.uint8)
    path = npz(x=x, y=np.arange(2000) % 2)
    load(path, max_images=10)  # What it imports on first use must not count.
    tracemalloc.start()
    try:
        load(path, max_images=10)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 5


def test_shrinking_averages_and_keeps_the_proportions(npz):
    stripes = np.tile(np.array([0, 255], np.uint8), (4, 40, 40))
    images = load(npz(x=stripes, y=[0, 0, 1, 1]), max_side=10)
    assert images.x.shape == (4, 1, 5, 10)
    assert_allclose(images.x, 0.5, atol=0.02)


@pytest.mark.filterwarnings("error")
def test_a_folder_with_clutter(folder):
    for stray in ("README.md", "a/Thumbs.db", "a/._0.png", ".cache/x.png", "../test/a/x.png"):
        (folder / stray).parent.mkdir(parents=True, exist_ok=True)
        (folder / stray).write_text("not an image")
    (folder / "empty").mkdir()
    for root in (folder, folder.parent):
        assert_is_sample(load(root))
        assert load(root).classes == ("a", "b", "c")


@pytest.mark.parametrize(
    ("training", "other"),
    [("training_set", "test_set"), ("seg_train/seg_train", "seg_test/seg_test"), ("Train", "val")],
)
def test_the_training_split_is_found_under_its_usual_names(folder, training, other):
    root = folder.parent / "data"
    shutil.copytree(folder, root / training)
    shutil.copytree(folder / "a", root / other / "a")
    assert_is_sample(load(root))


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (("train", "test"), "train has no subfolder with images"),
        (("train/a", "test/a"), r"two or more classes, but has \['a'\]"),
        (("val/a", "test/a"), "splits, not classes: test, val"),
    ],
)
def test_splits_are_never_taken_for_classes(folder, names, cause):
    for name in names:
        shutil.copytree(folder / "a", folder.parent / "data" / name)
    with pytest.raises(ValueError, match=cause):
        load(folder.parent / "data")


def test_a_class_may_be_called_train(folder):
    (folder / "c").rename(folder / "train")
    assert load(folder).classes == ("a", "b", "train")


def test_kinds_of_train_with_subfolders_are_classes(folder):
    for name in ("freight_train", "steam_train"):
        shutil.copytree(folder, folder.parent / "data" / name)
    assert load(folder.parent / "data").classes == ("freight_train", "steam_train")


def test_a_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for name in "ab":
        (tmp_path / name).mkdir()
        Image.new("RGB", (800, 400), "red").save(tmp_path / name / "photo.jpg", exif=exif)
    images = load(tmp_path)
    assert (images.x.shape[2:], images.size) == ((32, 16), (800, 400))


def test_mixed_sizes_and_modes(tmp_path):
    files = {
        "colour": (Image.new("RGB", (16, 16), (255, 0, 51)), [1, 0, 0.2]),
        "deep": (Image.fromarray(np.full((9, 30), 13107, np.uint16)), [0.2] * 3),
        "grey": (Image.new("L", (200, 200), 102), [0.4] * 3),
        "palette": (Image.new("RGB", (16, 16), (0, 255, 0)).convert("P"), [0, 1, 0]),
        "transparent": (Image.new("RGBA", (4, 4)), [1] * 3),
    }
    for name, (image, _) in files.items():
        (tmp_path / name).mkdir()
        image.save(tmp_path / name / "image.png")
    x, y, classes, *_ = load(tmp_path, max_side=16)
    assert x.shape == (5, 3, 16, 16)
    assert_allclose(x.mean(axis=(2, 3)), [files[classes[label]][1] for label in y], atol=1e-5)


def test_only_the_sampled_files_are_opened(folder, monkeypatch):
    opened, real_open = [], Image.open
    monkeypatch.setattr(Image, "open", lambda path: opened.append(path) or real_open(path))
    assert_is_sample(load(folder, max_images=6), 6)
    assert len(opened) == 6


def test_unreadable_files_are_named_and_left_out(folder):
    (folder / "a" / "cut.png").write_bytes((folder / "a" / "0.PNG").read_bytes()[:60])
    with pytest.warns(UserWarning, match=r"cut\.png"):
        assert_is_sample(load(folder))
    (folder / "d").mkdir()
    (folder / "a" / "cut.png").rename(folder / "d" / "cut.png")
    with pytest.warns(UserWarning), pytest.raises(ValueError, match="class 'd'"):
        load(folder)


def test_a_folder_without_classes(folder):
    with pytest.raises(ValueError, match="no subfolder with images"):
        load(folder / "a")


def test_an_unknown_source_lists_the_choices():
    with pytest.raises(ValueError, match=r"'missing\.npz' is not a file.*FashionMNIST"):
        load("missing.npz")


@pytest.fixture
def downloads(monkeypatch):
    """Stands in for the network: records each attempt, and fails it."""
    mnist = pytest.importorskip("torchvision.datasets.mnist")
    attempts = []

    def fail(url, **_):
        attempts.append(url)
        raise OSError("no connection")

    monkeypatch.setattr(mnist, "download_and_extract_archive", fail)
    return attempts


@pytest.mark.parametrize("name", ["FashionMNIST", "fashion_mnist"])
def test_a_cached_torchvision_dataset(tmp_path, downloads, name):
    raw = tmp_path / "FashionMNIST" / "raw"
    raw.mkdir(parents=True)
    for split in ("train", "t10k"):
        for kind, array in (("images-idx3", NCHW[:, 0]), ("labels-idx1", LABELS.astype(np.uint8))):
            header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
            (raw / f"{split}-{kind}-ubyte").write_bytes(header + array.tobytes())
    images = load(name, max_images=9, cache_dir=tmp_path)
    assert_is_sample(images, 9, 1)
    assert images.classes == ("T-shirt/top", "Trouser", "Pullover")
    assert not downloads


def test_a_missing_path_starts_no_download(tmp_path, downloads, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="'mnist' is not a file or a folder"):
        load_images(Path("mnist"), max_images=9, max_side=32, seed=0, cache_dir=tmp_path)
    assert not downloads


def test_a_failed_download(tmp_path, downloads):
    with pytest.raises(ValueError, match=r"Cannot download or read MNIST.*no connection"):
        load("mnist", cache_dir=tmp_path)
    assert downloads
