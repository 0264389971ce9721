"""What both stages of baseline plus offset cost. Run it on one core.

    python -m benchmarks.dataset.speed DATA [memory] [stage1] [break_even] [stage2]

Times are CPU seconds. The large sets are the 5,000 CIFAR-100 images, moved and mirrored.
"""

from __future__ import annotations

import argparse
import multiprocessing
import resource
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.dataset.variants import VARIANTS, Variant, build, read_source
from nas_surrogate.dataset.description import describe_dataset, read_sample

_TIMED_STEPS = 3


def seconds(work: Callable[[], Any], repeats: int = 1) -> tuple[float, Any]:
    times = []
    for _ in range(repeats):
        start = time.process_time()
        result = work()
        times.append(time.process_time() - start)
    return float(np.median(times)), result


class Enlarged:
    """A Dataset of any length and side, made as it is read."""

    def __init__(self, data: Path, n_images: int, side: int) -> None:
        self._x, y = read_source(data, Variant("cifar100", "whole"))
        self.targets, self._side = np.resize(y, n_images), side

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        copy, row = divmod(index, len(self._x))
        padded = np.pad(self._x[row], ((0, 4), (0, 4), (0, 0)), mode="reflect")
        top, left = copy // 2 % 5, copy // 10 % 5
        image = padded[top : top + 32, left : left + 32][:, :: -1 if copy % 2 else 1]
        if self._side != 32:
            image = np.asarray(Image.fromarray(image).resize((self._side, self._side)))
        return image, self.targets[index]


def stage1(data: Path) -> None:
    from sklearn.decomposition import PCA

    from benchmarks.dataset.plain import plain_measures

    dataset = Enlarged(data, 50_000, 32)
    pair = np.stack([dataset[index][0] for index in range(len(dataset))]), dataset.targets
    ours_s, description = seconds(lambda: describe_dataset(pair, cache=False), 3)
    sample = read_sample(pair, None, 0)
    plain_s, plain = seconds(lambda: plain_measures(sample, 0))
    print(f"Stage 1, with reading and the probe: {ours_s:.2f} s")
    print(f"The plain measures: {plain_s:.1f} s, {plain_s / ours_s:.1f} times as long")
    for solver in ("full", "covariance_eigh"):
        rows = sample.x.reshape(len(sample.y), -1)
        pca_s, _ = seconds(lambda s=solver, x=rows: PCA(svd_solver=s).fit(x))
        print(f"One PCA of the sample, {solver}: {pca_s:.1f} s")
    for name, value in description.measures.items():
        print(f"  {name}: {value:.5g}, plain {plain[name]:.5g}")


def _peak(data: Path, n_images: int, side: int) -> str:
    dataset = Enlarged(data, n_images, side)
    taken_s, _ = seconds(lambda: describe_dataset(dataset, cache=False))
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return f"{n_images:,} images of {side} pixels: {peak_mb:.0f} MB at most, {taken_s:.1f} s"


def memory(data: Path) -> None:
    """Run it first: a child process starts with its parent's peak."""
    for size in ((50_000, 32), (500_000, 32), (500_000, 224)):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.apply(_peak, (data, *size)))


def break_even(data: Path) -> None:
    """A few steps of each of 27 runs of the grid, scaled to 20 epochs on the whole set."""
    from benchmarks.dataset import grid

    for variant in (variant for variant in VARIANTS if variant.label == "native"):
        path = data / "images" / f"{variant.source}.npz"
        stage1_s, description = seconds(lambda p=path: describe_dataset(p, cache=False), 3)
        tensors, runs_s = grid.to_tensors(build(data, variant)), []
        for number in range(3):
            for settings in grid.draw_group(variant.name, number, description.n_images):
                model = grid.build_model(settings, description.shape, description.n_classes)
                steps = grid.train(model, settings, tensors)
                next(steps)
                taken_s, _ = seconds(lambda s=steps: list(islice(s, _TIMED_STEPS)))
                runs_s.append(taken_s / _TIMED_STEPS * 20 * description.n_images / settings.batch)
        run_s = np.median(runs_s)
        print(f"{variant.source}: {stage1_s:.2f} s, run {run_s:.0f} s, K = {stage1_s / run_s:.4f}")


def stage2(data: Path) -> None:
    """Ours starts from the user's table. scikit-learn is handed the finished matrix."""
    from benchmarks.dataset import fit as dataset_fit
    from benchmarks.dataset.corpus import read_corpus
    from nas_surrogate.dataset.columns import INPUTS
    from nas_surrogate.dataset.surrogate import dataset_surrogate

    datasets, runs = read_corpus(data)
    rows = dataset_fit.training_rows(datasets, runs, datasets["probe_accuracy"])
    _, peer = dataset_fit.fit_offset(rows)
    surrogate = dataset_surrogate(describe_dataset(data / "images" / "cifar10.npz", cache=False))
    for n_rows, repeats in ((1, 300), (100, 50), (10_000, 5)):
        some = rows.sample(n_rows, replace=True, random_state=0)
        table, matrix = {n: some[n].to_numpy() for n in INPUTS}, some[dataset_fit.OFFSET_TERMS]
        ours_s, _ = seconds(lambda t=table: surrogate.predict(t), repeats)
        peer_s, _ = seconds(lambda m=matrix.to_numpy(): peer.predict(m), repeats)  # noqa: B008
        ours_us, ratio = 1e6 * ours_s / n_rows, ours_s / peer_s
        print(f"{n_rows:,} models at once: {ours_us:.1f} µs each, {ratio:.2f} of scikit-learn's")


def main() -> None:
    parts = {part.__name__: part for part in (memory, stage1, break_even, stage2)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(parts)} (default: all)")
    options = parser.parse_args()
    for name in options.parts or parts:
        parts[name](options.data)


if __name__ == "__main__":
    main()
