import warnings

import numpy as np
import pytest

import nas_surrogate as ns
from nas_surrogate.refitting import jobs


def test_filters_that_a_job_leaves_behind_neither_last_nor_hide_our_warnings(
    quick_refit, monkeypatch
):
    screen = jobs.screen

    def leaky(*args, **options):
        warnings.simplefilter("ignore")
        return screen(*args, **options)

    monkeypatch.setattr(jobs, "screen", leaky)
    x, accuracy = np.random.default_rng(0).random((2, 40))
    with pytest.warns(UserWarning, match="No formula beats the mean"):
        ns.refit({"x": x, "accuracy": accuracy}, n_jobs=1)
        assert ("ignore", None, Warning, None, 0) not in warnings.filters
