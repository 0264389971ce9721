import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
)

from nas_surrogate.dataset.images import load_images, objects

Y = np.repeat([0, 1, 2], [30, 20, 10])
# Each image's first pixel gives away its index.
NHWC = np.random.default_rng(0).integers(0, 256, (60, 8, 8, 3), dtype=np.uint8)
NHWC[:, 0, 0, 0] = np.arange(60)
NCHW = torch.tensor(NHWC).permute(0, 3, 1, 2) / 255
TENSORS = TensorDataset(NCHW, torch.tensor(Y))
BUFFER = torch.empty(3, 8, 8)


def load(source, n_images=12):
    return load_images(source, max_images=n_images, max_side=32, seed=0)


class Items(Dataset):
    def __init__(self, item=lambda i: (NCHW[i], Y[i]), targets=None):
        self._item, self.targets, self.n_read = item, targets, 0

    def __len__(self):
        return 60

    def __getitem__(self, index):
        self.n_read += 1
        return self._item(index)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(NCHW, Y, strict=True)


@pytest.mark.parametrize(
    "source",
    [
        [NCHW.double().requires_grad_(), torch.tensor(Y)],
        (list(NHWC), list(Y)),
        ([Image.fromarray(x) if i % 2 else x for i, x in enumerate(NHWC)], Y),
        (NHWC, pd.Series(np.array(["a", "b", "c"], dtype=object)[Y], index=range(5, 65))),
        TENSORS,
        DataLoader(TENSORS, batch_size=7),
        ConcatDataset([Subset(TENSORS, range(25)), Subset(TENSORS, range(25, 60))]),
        Items(lambda i: (Image.fromarray(NHWC[i]), "abc"[Y[i]]), targets=list(Y)),
        Items(lambda i: {"image": NHWC[i], "label": np.eye(3)[Y[i]]}, targets=Y),
        Items(lambda i: (BUFFER.copy_(NCHW[i]), Y[i]), targets=Y),
        ([x.astype(float) if i % 2 else x for i, x in enumerate(NHWC)], Y),
        (NHWC, np.eye(3)[Y] * 0.7 + 0.1),
        (NHWC, Y.astype(float).astype(object)),
    ],
    ids=range(13),
)
def test_every_container_gives_the_same_sample(source):
    expected, images = load((NHWC, Y)), load(source)
    assert_allclose(images.x, expected.x, atol=1e-6)
    assert_array_equal(images.y, expected.y)
    assert np.bincount(images.y).tolist() == [6, 4, 2]
    assert (images.counts.tolist(), images.is_stratified) == ([30, 20, 10], True)


@pytest.mark.parametrize("targets", [Y, None])
def test_only_the_sample_is_read(targets):
    dataset = Items(targets=targets)
    images = load(dataset, 30)
    assert (dataset.n_read, images.counts.sum()) == (30, 60)
    assert images.is_stratified == (targets is not None)
    assert_array_equal(images.y, Y[(images.x[:, 0, 0, 0] * 255).round().astype(int)])


def test_the_items_labels_win_over_the_listed_ones():
    images = load(Items(lambda i: (NCHW[i], Y[i] > 0), targets=Y), 60)
    assert images.counts.tolist() == [30, 30]


def test_mixed_sizes_and_channels():
    x = [
        np.full(shape, 51, np.uint8) for shape in ((40, 40), (64, 64, 3), (3, 64, 64), (70, 70, 4))
    ]
    images = load((x, [0, 0, 1, 1]))
    assert (images.x.shape, images.size) == ((4, 3, 32, 32), (64, 64))
    assert_allclose(images.x, 0.2, atol=1e-6)


def test_an_unreadable_item_is_named_and_left_out():
    with pytest.warns(UserWarning, match="item 7 of the Items: ZeroDivisionError"):
        images = load(Items(lambda i: (NCHW[i], Y[i] + 0 // (i - 7)), targets=Y), 60)
    assert images.counts.tolist() == [29, 20, 10]
    with pytest.warns(UserWarning, match="image 59 of the pair"):
        assert load(([*NHWC[:59], None], Y), 60).counts.tolist() == [30, 20, 9]


def test_a_dataset_whose_items_all_fail_is_refused_without_trying_them_all():
    with pytest.raises(ValueError, match="item 0 of the Items: ZeroDivisionError"):
        load(dataset := Items(lambda i: 1 / 0, targets=Y), 60)
    assert dataset.n_read == 20


@pytest.mark.parametrize(
    ("source", "error", "cause"),
    [
        ((NHWC, Y[:5]), ValueError, "60 images but 5 labels"),
        ((NHWC, [None] * 60), ValueError, "label None"),
        ((["a.png", "b.png"], [0, 1]), ValueError, "image 0 .* not numbers"),
        ((np.ones((60, 13)), Y), ValueError, r"shape \(60, 13\)"),
        ((NHWC[:0], Y[:0]), ValueError, r"shape \(0, 8"),
        (Items(lambda i: NCHW[i]), ValueError, r"not an \(image, label\) pair"),
        (Items(lambda i: {"photo": 1}), ValueError, "'photo'"),
        (Items(lambda i: (NCHW[i], 0.5)), ValueError, "label 0.5"),
        (Items(lambda i: (NCHW[i], 3)), ValueError, r"two or more classes, but has \['3'\]"),
        (NHWC, TypeError, "got a ndarray"),
        (Dataset(), TypeError, "Dataset that has a length"),
        (iter([TENSORS[0], NCHW[1]]), ValueError, r"item 1 .* not an \(image, label\) pair"),
        (iter([]), ValueError, "two or more classes"),
        ((NHWC, pd.Series(["a", "b", np.nan] * 20, dtype=object)), ValueError, "label nan"),
    ],
    ids=range(14),
)
def test_bad_sources_name_the_cause(source, error, cause):
    with pytest.raises(error, match=cause):
        load(source)


def test_a_large_jpeg_keeps_its_true_size(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        Image.new("RGB", (800, 600), "red").save(tmp_path / name / "photo.jpg")
    images = load(tmp_path)
    assert (images.x.shape, images.size) == ((2, 3, 24, 32), (600, 800))


@pytest.mark.parametrize("source", [Stream(), DataLoader(Stream(), batch_size=7)])
def test_a_short_stream_gives_what_its_arrays_do(source):
    expected, images = load((NHWC, Y), 60), load(source, 60)
    assert_array_equal(images.x, expected.x)
    assert_array_equal(images.y, expected.y)


def test_a_long_sorted_stream_is_sampled_throughout_and_keeps_a_rare_class():
    labels = np.repeat([0, 1, 2], [1500, 498, 2])
    images = load(((np.full((1, 1), i / 2000), label) for i, label in enumerate(labels)), 100)
    indices = (images.x.ravel() * 2000).round().astype(int)
    assert_array_equal(images.y, labels[indices])
    assert images.counts.tolist() == [1500, 498, 2] and (images.y == 2).sum() == 2
    assert len(set(indices)) == 100 and np.bincount(indices // 500).min() > 12


def test_an_endless_stream_is_refused(monkeypatch):
    monkeypatch.setattr(objects, "MAX_ITEMS", 100)
    with pytest.raises(ValueError, match=r"not ended after 100 items.*islice"):
        load(itertools.cycle(Stream()))


def test_a_loader_that_draws_from_one_split_gives_only_that():
    images = load(DataLoader(TENSORS, sampler=SubsetRandomSampler(range(20, 55))))
    assert images.counts.tolist() == [10, 20, 5]


def test_an_image_folder_dataset_keeps_its_class_names(tmp_path):
    datasets = pytest.importorskip("torchvision.datasets")
    for name, image in zip("ab", NHWC, strict=False):
        (tmp_path / name).mkdir()
        Image.fromarray(image).save(tmp_path / name / "image.png")
    assert load(datasets.ImageFolder(tmp_path)).classes == ("a", "b")


def test_the_names_of_equal_classes_do_not_change_the_sample():
    y = np.arange(60) % 5
    assert_array_equal(load((NHWC, np.array(list("edcba"))[y])).x, load((NHWC, y)).x)


def test_shrinking_rounds_alike_on_either_scale():
    large = np.random.default_rng(0).integers(0, 256, (4, 64, 64), dtype=np.uint8)
    assert_array_equal(load((large / 255, [0, 1] * 2)).x, load((large, [0, 1] * 2)).x)


def test_a_nearly_black_image_among_others_stays_so():
    images = load(([np.ones((8, 8), np.uint8), np.full((8, 8), 255, np.uint8)], [0, 1]))
    assert_allclose(images.x.min(), 1 / 255)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((3, 2, 2), (3, 2, 2)),
        ((4, 4, 3), (3, 4, 4)),
        ((4, 9, 9), (4, 9, 9)),
        ((9, 9, 4), (4, 9, 9)),
    ],
)
def test_which_axis_holds_the_channels(shape, expected):
    assert load((np.ones((60, *shape)), Y)).x.shape[1:] == expected
