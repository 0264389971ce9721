"""Pools of computed curves."""

from nas_surrogate.logs.trial import LoggedTrial
from nas_surrogate.replay.pool import Pool, distributions_of
from tests.studies import rising


def pool_of(curves, direction="maximize", **columns):
    """Each run has a parameter ``x``, and any field for which a column is given."""
    runs = []
    for index, curve in enumerate(curves):
        fields = {"params": {"x": index / len(curves)}}
        fields |= {name: column[index] for name, column in columns.items()}
        runs.append(LoggedTrial(name="", state="complete", curve=dict(enumerate(curve)), **fields))
    objectives = {"value": direction, **dict.fromkeys(runs[0].results, "minimize")}
    return Pool(name="toy", objectives=objectives, runs=runs, distributions=distributions_of(runs))


CURVES = [rising(index / 100) for index in range(1, 101)]
POOL = pool_of(CURVES)
