"""The fifteen measures computed plainly with scikit-learn: the reference for values and speed."""

from __future__ import annotations

import numpy as np
from scipy.stats import entropy, gmean
from sklearn.decomposition import PCA
from sklearn.feature_selection import f_classif
from sklearn.linear_model import RidgeClassifierCV
from sklearn.metrics import pairwise_distances
from sklearn.neighbors import KNeighborsClassifier

from nas_surrogate.dataset.images import Images
from nas_surrogate.dataset.measures import draw_interpolation, in_canonical_order


def plain_measures(sample: Images, seed: int) -> dict[str, float]:
    """On the same sample, with the same interpolated points. Each class needs two images."""
    images, y = in_canonical_order(sample)
    x = images.reshape(len(y), -1)
    n_points, n_features = x.shape
    n_classes, varying = len(sample.classes), x[:, np.ptp(x, axis=0) > 0]

    covariance = np.cov(x, rowvar=False)
    fisher = f_classif(varying.astype(float), y)[0] * (n_classes - 1) / (n_points - n_classes)
    volumes, efficiencies = [], []
    for label in range(n_classes):
        own, rest = varying[y == label], varying[y != label]
        low, high = np.maximum(own.min(0), rest.min(0)), np.minimum(own.max(0), rest.max(0))
        volumes.append(gmean((high - low).clip(0) / np.ptp(varying, axis=0)))
        efficiencies.append(((varying < low) | (varying > high)).mean(axis=0).max())

    penalty = x.var(axis=0, dtype=float).sum()
    ridge = RidgeClassifierCV([penalty], scoring="accuracy", store_cv_results=True).fit(x, y)
    scores = ridge.cv_results_[..., 0]
    predicted = scores.argmax(axis=1) if n_classes > 2 else scores[:, 0] > 0

    distances = pairwise_distances(x)
    np.fill_diagonal(distances, np.inf)
    is_same = y[:, None] == y
    same, other = (np.where(mask, distances, np.inf).min(axis=1) for mask in (is_same, ~is_same))
    peers, shares = draw_interpolation(y, np.random.default_rng(seed))
    between = x + shares[:, None] * (x[peers] - x)

    explained = PCA(svd_solver="full").fit(x).explained_variance_ratio_.cumsum()
    n_components = int((explained < 0.95).sum()) + 1
    return {
        "mean_variance": covariance.diagonal().mean(),
        "mean_covariance": covariance[~np.eye(n_features, dtype=bool)].mean(),
        "max_fisher_ratio": fisher.max(),
        "overlap_volume": np.mean(volumes),
        "feature_efficiency": np.mean(efficiencies),
        "linear_error": np.mean(predicted != y),
        "neighbour_error": np.mean(y[distances.argmin(axis=1)] != y),
        "neighbour_ratio": same.sum() / other.sum(),
        "interpolated_error": 1 - KNeighborsClassifier(1).fit(x, y).score(between, y),
        "pca_components": n_components,
        "pca_per_feature": n_components / n_features,
        "pca_per_point": n_components / n_points,
        "features_per_point": n_features / n_points,
        "class_entropy": entropy(sample.counts, base=n_classes),
        "imbalance_ratio": sample.counts.max() / sample.counts.min(),
    }
