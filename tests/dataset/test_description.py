import json
import random
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.ndimage import zoom
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset

from nas_surrogate.dataset import description as module
from nas_surrogate.dataset.description import describe_dataset

pytestmark = pytest.mark.filterwarnings("error")

_DIGITS = load_digits()
X = zoom(_DIGITS.images[:300] * 15, (1, 2, 2), order=1).round().astype(np.uint8)
Y = _DIGITS.target[:300]


@pytest.fixture(scope="module")
def digits():
    return describe_dataset((X, Y), cache=False)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NAS_SURROGATE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_easy_data_has_a_high_baseline_within_its_interval(digits):
    low, high = digits.interval
    assert type(digits.baseline) is float and 0.6 < low < digits.baseline <= high <= 1
    assert len(digits.measures) == 15 and set(digits.measures) < set(digits.seconds)
    assert (digits.n_images, digits.n_classes, digits.shape) == (300, 10, (1, 16, 16))
    assert digits.is_familiar and not digits.notes
    assert f"{digits.baseline:.3f}" in str(digits)


def test_the_baseline_falls_with_wrong_labels_and_rises_with_images(digits):
    rng = np.random.default_rng(0)
    half, none = (
        describe_dataset((X, np.where(rng.random(300) < p, rng.permutation(Y), Y)), cache=False)
        for p in (0.5, 1)
    )
    assert none.baseline == pytest.approx(0.1, abs=0.08)
    assert half.baseline == pytest.approx(0.5, abs=0.15)
    few, many = (describe_dataset((X, Y), n_train=n, cache=False) for n in (200, 20_000))
    assert (few.n_sampled, many.n_train) == (200, 20_000) and few.baseline < many.baseline


def test_form_order_and_names_change_nothing(digits, tmp_path):
    np.savez(tmp_path / "digits.npz", x=X[::-1, ..., None], y=Y[::-1])
    for index, (image, label) in enumerate(zip(X, Y, strict=True)):
        (tmp_path / "folder" / f"class {9 - label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "folder" / f"class {9 - label}" / f"{index}.png")
    forms = [
        (X[:, None] / 255, np.array(list("jihgfedcba"))[Y]),
        TensorDataset(torch.tensor(X[:, None]) / 255, torch.tensor(Y)),
        tmp_path / "digits.npz",
        str(tmp_path / "folder"),
    ]
    for data in forms:
        other = describe_dataset(data, cache=False)
        assert other.measures == pytest.approx(digits.measures, rel=1e-4)
        assert other.baseline == pytest.approx(digits.baseline, abs=1e-3)


@pytest.mark.parametrize(
    ("n_images", "n_classes", "n_sampled"),
    [(700, 2, 700), (5000, 2, 1000), (5000, 200, 2000), (30_000, 2, 3000), (90_000, 2, 5000)],
)
def test_the_sample_is_a_tenth_within_a_floor_and_a_cap(n_images, n_classes, n_sampled):
    pair = np.arange(n_images, dtype=float).reshape(-1, 1, 1), np.arange(n_images) % n_classes
    assert len(module.read_sample(pair, None, 0).y) == n_sampled


def test_strange_data_is_called_so_and_gets_a_wider_interval(digits):
    noise = np.random.default_rng(0).random(X.shape)
    with pytest.warns(UserWarning, match="unlike any.*neighbouring pixels"):
        strange = describe_dataset((noise, Y), cache=False)
    assert not strange.is_familiar and "unlike any" in str(strange)
    assert strange.interval[1] - strange.baseline > 1.5 * (digits.baseline - digits.interval[0])


def test_a_class_with_one_image_is_named():
    labels = np.r_[["rare"], Y[1:].astype(str)]
    with pytest.warns(UserWarning, match="imbalance"):
        description = describe_dataset((X, labels), cache=False)
    assert "one image" in description.notes[-1] and "'rare'" in description.notes[-1]
    assert description.baseline > 0.7


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        ((X, Y * 0), {}, "two or more classes"),
        ((X, np.arange(300)), {}, "a label of its own"),
        ((X * 0, Y), {}, "images are the same"),
        ((X, Y), {"n_train": 0.8}, "n_train.*0.8"),
        ((X, Y), {"n_train": 5}, "n_train.*number of classes, 10.*5"),
        ((X, Y), {"seed": -1}, "seed.*-1"),
        (None, {}, "data is None"),
    ],
    ids=range(7),
)
def test_bad_input_names_the_cause(data, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        describe_dataset(data, **options)


def test_the_cache_goes_by_content(cache, monkeypatch):
    first = describe_dataset((X, Y))
    assert not first.is_cached
    changed = X.copy()
    changed[5, 3, 3] += 1
    assert not describe_dataset((changed, Y)).is_cached
    assert not describe_dataset((X, np.r_[Y[1], Y[0], Y[2:]])).is_cached
    monkeypatch.delattr(module, "measure")
    again = describe_dataset((X.copy(), list(Y)))
    assert again.is_cached and again == first
    assert len(list(cache.rglob("*.json"))) == 3


def test_a_damaged_entry_is_made_again(cache, digits):
    describe_dataset((X, Y))
    [entry] = cache.rglob("*.json")
    whole = entry.read_text()
    for damaged in (whole[:100], json.dumps({**json.loads(whole), "values": {}})):
        entry.write_text(damaged)
        assert describe_dataset((X, Y)).measures == pytest.approx(digits.measures, rel=1e-4)
    assert describe_dataset((X, Y)).is_cached


def test_an_unwritable_cache_costs_only_a_note(cache, digits):
    cache.write_text("a file where the folder should be")
    description = describe_dataset((X, Y))
    assert description.baseline == pytest.approx(digits.baseline, abs=1e-3)
    assert "NAS_SURROGATE_CACHE" in description.notes[0]


def test_threads_may_fill_one_entry_together(cache, digits):
    with ThreadPoolExecutor(3) as pool:
        descriptions = list(pool.map(describe_dataset, [(X, Y)] * 3))
    for description in descriptions:
        assert description.measures == pytest.approx(digits.measures, rel=1e-4)
    assert len(list((cache / "measures").iterdir())) == 1
    assert describe_dataset((X, Y)).is_cached


def test_one_image_of_each_class_is_enough_to_train_on():
    with warnings.catch_warnings(action="ignore", category=module.UnfamiliarDataWarning):
        description = describe_dataset((X, Y), n_train=10, cache=False)
    assert (description.n_train, description.n_sampled) == (10, 20)


def test_many_copies_are_named():
    with warnings.catch_warnings(action="ignore", category=module.UnfamiliarDataWarning):
        description = describe_dataset((X[:150].repeat(2, axis=0), Y[:150].repeat(2)), cache=False)
    assert "50% of the sampled images are copies" in description.notes[-1]


def test_augmentation_follows_the_seed_and_leaves_the_callers_draws_alone(one_thread):
    def draws():
        return random.random(), np.random.random(), torch.rand(()).item()

    def sample_after(callers_seed):
        for set_seed in (random.seed, np.random.seed, torch.manual_seed):
            set_seed(callers_seed)
        items = ((image / 255 * np.mean(draws()), y) for image, y in zip(X, Y, strict=True))
        return module.read_sample(items, None, 0).x

    first, second, after = sample_after(1), sample_after(2), draws()
    assert np.array_equal(first, second)
    assert after[:2] == (random.Random(2).random(), np.random.RandomState(2).random())
    assert after[2] == torch.rand((), generator=torch.Generator().manual_seed(2)).item()


def test_the_callers_pixels_are_left_alone():
    x = (X / 100 - 1).astype(np.float32)
    before = x.copy()
    describe_dataset((x, Y), cache=False)
    assert np.array_equal(x, before)
