import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from sklearn.datasets import load_digits

from benchmarks.dataset.plain import plain_measures
from nas_surrogate.dataset import measures
from nas_surrogate.dataset.images import load_images
from nas_surrogate.dataset.measures import MEASURES, measure


def sample_of(x, y):
    return load_images((x, y), max_images=len(y), max_side=32, seed=0)


def blobs(n_images, shape, n_classes, *, blur=1.0):
    """Smooth random images around a faint pattern per class, in classes of unequal size."""
    rng = np.random.default_rng(0)
    y = np.minimum(np.arange(n_images) % (n_classes + 1), n_classes - 1)
    x = rng.normal(size=(n_images, *shape)) + 0.2 * rng.normal(size=(n_classes, *shape))[y]
    return gaussian_filter(x, (0, 0, blur, blur)), y


DIGITS = tuple(array[:300] for array in load_digits(return_X_y=True))


@pytest.mark.parametrize(
    "pair",
    [DIGITS, blobs(60, (3, 9, 7), 4), blobs(200, (1, 5, 5), 2)],
    ids=["digits", "fewer images than pixels", "two classes"],
)
def test_all_fifteen_equal_the_plain_reference(pair):
    sample = sample_of(*pair)
    values, plain = measure(sample, 3).values, plain_measures(sample, 3)
    assert list(plain) == list(MEASURES) and len(plain) == 15
    assert {name: values[name] for name in MEASURES} == pytest.approx(plain, rel=1e-3, abs=1e-6)


def test_dropping_faint_coordinates_changes_little(monkeypatch):
    monkeypatch.setattr(measures, "_EXACT_SIZE", 50)
    sample = sample_of(*blobs(300, (3, 12, 12), 5, blur=1.5))
    assert measures.centred_points(sample.x)[0].shape[1] < 3 * 12 * 12 / 2
    values = measure(sample, 0).values
    for name, plain in plain_measures(sample, 0).items():
        assert values[name] == pytest.approx(plain, rel=0.03, abs=0.015), name


def test_they_agree_with_problexity_where_the_definitions_do():
    theirs = pytest.importorskip("problexity.classification")
    sample = sample_of(*blobs(90, (1, 3, 3), 2, blur=0.5))
    x, y, ours = sample.x.reshape(90, -1).astype(float), sample.y, measure(sample, 0).values
    assert ours["overlap_volume"] ** 9 == pytest.approx(theirs.f2(x, y), rel=1e-4)
    assert 1 - ours["feature_efficiency"] == pytest.approx(theirs.f3(x, y))
    # Theirs counts the pair of classes in both orders.
    assert 1 / (1 + 2 * ours["max_fisher_ratio"]) == pytest.approx(theirs.f1(x, y), rel=1e-4)
    assert ours["neighbour_error"] == pytest.approx(theirs.n3(x, y))
    # Their N2 is left out: it takes the second-nearest image of the other class.
    assert ours["features_per_point"] == pytest.approx(theirs.t2(x, y))
    assert ours["pca_per_point"] == pytest.approx(theirs.t3(x, y))
    assert ours["pca_per_feature"] == pytest.approx(theirs.t4(x, y))
    assert 1 - ours["class_entropy"] == pytest.approx(theirs.c1(x, y))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("x", "y"),
    [
        (np.arange(3.0).reshape(3, 1, 1), [0, 0, 1]),
        (np.repeat(np.eye(2), 5, axis=0).reshape(10, 1, 2), [0] * 5 + [1] * 5),
        (np.repeat(np.eye(2), 4, axis=0).reshape(8, 2, 1), [0, 1] * 4),
    ],
    ids=["one pixel", "each class is one image", "copies under both labels"],
)
def test_degenerate_samples_have_finite_measures(x, y):
    assert np.isfinite(list(measure(sample_of(x, y), 0).values.values())).all()


def test_the_probe_sees_a_texture_wherever_it_lies():
    rng = np.random.default_rng(0)
    y = np.arange(120) % 2
    stripes = np.sin(np.arange(16) + rng.uniform(0, 7, (120, 1, 1))) + rng.normal(
        size=(120, 16, 16)
    )
    x = np.where(y[:, None, None], stripes, stripes.transpose(0, 2, 1))
    values = measure(sample_of(x, y), 0).values
    assert values["probe_accuracy"] > 0.9 and values["linear_error"] > 0.3
