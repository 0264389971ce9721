"""Screening from end to end."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from nas_surrogate._internal.columns import Floats
from nas_surrogate.refitting.observations import Labels
from nas_surrogate.refitting.screening.results import Screening


def screen(
    inputs: Mapping[str, Floats],
    target: Floats,
    *,
    group: Labels | None,
    epoch: Floats | None,
    seed: int,
    quick: bool = False,
) -> Screening:
    """Measure how the target depends on each input, within groups and epochs.

    Args:
        inputs: Finite columns, without the epoch.
        target: A finite value per row.
        group: Each row's dataset, if there are several.
        epoch: Each row's epoch, if known.
        seed: For the subsamples and the permutations.
        quick: Whether to subsample much harder, as is needed inside every fold.
    """
    # These import numba, which is optional and which reading a result does not need.
    from nas_surrogate.refitting.screening.cells import measure_cells
    from nas_surrogate.refitting.screening.gates import judge
    from nas_surrogate.refitting.screening.samples import choose_samples

    inputs = {name: np.asarray(column, dtype=float) for name, column in inputs.items()}
    samples, sample_notes = choose_samples(inputs, np.asarray(target, dtype=float), group, epoch)
    cells, cell_notes = measure_cells(inputs, samples, seed=seed, quick=quick)
    pooled, gate_notes = judge(inputs, cells)
    notes = (*sample_notes, *cell_notes, *gate_notes)
    return Screening(pooled=pooled, cells=tuple(cells), notes=notes)
