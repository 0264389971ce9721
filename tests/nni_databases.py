"""An experiment's database, for what real experiments leave too rarely to wait for."""

import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import nni
import nni_node


class Database:
    """Writes ``nni.sqlite`` as NNI's manager does, with the manager's own schema."""

    def __init__(self, folder, **config):
        source = Path(nni_node.__path__[0], "core", "sqlDatabase.js").read_text()
        self.path = folder / "db" / "nni.sqlite"
        self.path.parent.mkdir()
        with closing(sqlite3.connect(self.path)) as database:
            database.executescript(re.search("createTables = `(.*?)`", source, re.DOTALL)[1])
        self.insert("ExperimentProfile", params=json.dumps(config), id="abc")

    def insert(self, table, **cells):
        with closing(sqlite3.connect(self.path)) as database, database:
            marks = ", ".join("?" * len(cells))
            database.execute(
                f"insert into {table} ({', '.join(cells)}) values ({marks})", [*cells.values()]
            )

    def trial(self, name, number, parameters, curve=(), final=None, end="SUCCEEDED", got=None):
        form = json.dumps({"parameter_id": number, "parameters": parameters})
        self.insert("TrialJobEvent", timestamp=1000, trialJobId=name, event="RUNNING", data=form)
        metrics = [("PERIODICAL", step, metric) for step, metric in enumerate(curve)]
        for kind, step, metric in metrics + [("FINAL", 0, final)] * (final is not None):
            cells = {"type": kind, "sequence": step, "data": json.dumps(nni.dump(metric))}
            self.insert(
                "MetricData", trialJobId=name, parameterId=number if got is None else got, **cells
            )
        if end:
            self.insert("TrialJobEvent", timestamp=3500, trialJobId=name, event=end)
