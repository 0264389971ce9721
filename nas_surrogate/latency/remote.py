"""Timings made elsewhere: probes go out as ONNX files, and a table of timings comes back."""

from __future__ import annotations

import dataclasses
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from nas_surrogate._internal.checks import check_mapping
from nas_surrogate._internal.columns import Floats
from nas_surrogate._internal.files import FileFormat
from nas_surrogate.features import Features
from nas_surrogate.features.record import from_record, to_record
from nas_surrogate.formula.expression import Expression
from nas_surrogate.formula.parser import parse
from nas_surrogate.latency.profile import model_column
from nas_surrogate.latency.settings import CPU, TimingSettings
from nas_surrogate.logs.columns import input_columns
from nas_surrogate.names import MACHINE_NAMES, MS_NAMES, find_name, words_in_order
from nas_surrogate.tables import TableSource, numeric_column, read_table
from nas_surrogate.tables.columns import stray_word

if TYPE_CHECKING:
    from nas_surrogate.features.counting import CountedModel

MANIFEST = "probes.json"
TIMINGS = "timings.csv"
SCRIPT = "time_probes.py"

_FORMAT = FileFormat("nas-surrogate-probes", "a list of probes", ("settings", "probes"))

# What a benchmark reports beside a timing: its quantiles, its spread, its rate, its repeats.
_STATISTIC = re.compile(
    r"[pq]\d+|percentile\d*|quantile|mean|avg|average|median|min|max|std|sd|var|variance|iqr|mad"
    r"|ci\d*|cv|jitter|spread|us|ns|qps|ips|rate|speed|speedup|runs|iters|iterations"
    r"|repeats|rounds|power|watts|temp|temperature|peak|memory|mem|rss|mb|dev"
)
_SETTING_NAMES = {
    "machine": MACHINE_NAMES,
    "runtime": ("runtime",),
    "provider": ("provider", "backend"),
    "threads": ("threads",),
    "batch_size": ("batch_size",),
    "precision": ("precision",),
}
_COUNT_NAMES = ("params", "macs", "flops", "layers")


@dataclasses.dataclass(frozen=True)
class TimingsTable:
    """The rows of a table that have a timing, and those timings."""

    table: pd.DataFrame
    ms: Floats

    @classmethod
    def read(cls, source: TableSource) -> TimingsTable:
        """Read a table with a column of milliseconds. Rows where it is empty are left out."""
        table = read_table(source)
        column = find_name(table.columns, "ms", *MS_NAMES)
        if column is None:
            raise ValueError(
                "The timings need a column named ms or latency_ms, in milliseconds, but the "
                f"columns are {', '.join(map(repr, table.columns)):.300}. Rename one."
            )
        ms = numeric_column(table, column)
        if pd.api.types.is_timedelta64_dtype(table[column]):
            ms = 1e3 * ms
        is_timed = ~np.isnan(ms)
        if not is_timed.any():
            raise ValueError(f"The column {column!r} is empty. Fill in each model's milliseconds.")
        check_ms(np.where(is_timed, ms, 1.0))
        if not is_timed.all():
            warnings.warn(
                f"{(~is_timed).sum()} of {len(ms)} rows have no timing, and are left out.",
                stacklevel=2,
            )
        return cls(table[is_timed].drop(columns=column).reset_index(drop=True), ms[is_timed])

    def settings(self, may_vary: Sequence[str] = ()) -> TimingSettings:
        """What the table says it was timed with. A profile is for one device and one setting."""
        known: dict[str, Any] = {}
        for name, spellings in _SETTING_NAMES.items():
            column = find_name(self.table.columns, *spellings)
            if column is None or column in may_vary:
                continue
            values = self.table[column].dropna().unique().tolist()
            if len(values) > 1 and not (name == "precision" and "fp32" in may_vary):
                raise ValueError(
                    f"The column {column!r} has several values, such as {values[0]!r} and "
                    f"{values[1]!r}, but a profile is for one. Keep the rows of one of them."
                )
            if len(values) == 1 and name in ("threads", "batch_size"):
                value = float(np.nanmax(numeric_column(self.table, column)))
                known[name] = int(value) if value.is_integer() else value
            elif len(values) == 1:
                known[name] = str(values[0]).lower() if name == "precision" else str(values[0])
        return TimingSettings(**known)

    def columns(self, names: Sequence[str], precision: str | None) -> dict[str, Floats]:
        """These columns as numbers, whatever their letter case and punctuation in the table."""
        found = {name: find_name(self.table.columns, name) for name in names}
        columns = {name: numeric_column(self.table, c) for name, c in found.items() if c}
        if "fp32" in names and "fp32" not in columns:
            column = find_name(self.table.columns, "precision")
            cells = self.table[column] if column else [precision] * len(self.ms)
            columns["fp32"] = np.array([float(str(cell).lower() != "int8") for cell in cells])
        if missing := [name for name in names if name not in columns]:
            raise ValueError(
                f"The timings have no column {', '.join(map(repr, missing[:5]))}. Their columns "
                f"are {', '.join(map(repr, self.table.columns)):.300}."
            )
        return columns

    def work_columns(self) -> list[str]:
        """The columns that differ between models, and are known before a model is run."""
        settings = {find_name(self.table.columns, *names) for names in _SETTING_NAMES.values()}
        inputs = set(filter(_may_be_work, input_columns(self.table, self.ms, "ms")))
        varied = (n for n in self.table if n not in settings and self.table[n].nunique() > 1)
        return [name for name in map(str, varied) if name in inputs or model_column(name)]

    def terms(self, texts: Sequence[str] | None) -> list[Expression]:
        """The user's terms, or else every numeric column that could be an amount of work."""
        if texts is not None:
            texts = [texts] if isinstance(texts, str) else texts
            return [Expression((text,)) if text in self.table else parse(text) for text in texts]
        names = []
        for column in self.work_columns():
            cells = self.table[column]
            if (count := find_name(_COUNT_NAMES, column)) or pd.api.types.is_numeric_dtype(cells):
                names.append(count or column)
            elif word := stray_word(cells):
                warnings.warn(
                    f"The column {column!r} is not priced, as it holds {word!r} among its numbers. "
                    "Correct that cell, or leave its row out.",
                    stacklevel=2,
                )
        if not names:
            raise ValueError(
                "The timings have no numeric column that differs between models, such as macs. "
                "Add some. If these are timings of exported probes, give their folder as probes."
            )
        return [Expression((name,)) for name in names]


def _may_be_work(name: str) -> bool:
    # Every word must be one: max_pool and kernel_max are parts of a model.
    words = words_in_order(name)
    is_statistic = bool(words) and all(map(_STATISTIC.fullmatch, words))
    is_rate = "per" in words and words[-1] in ("s", "second")
    return not (is_statistic or is_rate)


def check_ms(ms: Floats) -> Floats:
    """Return ``ms`` if all of them are positive and finite."""
    is_valid = np.isfinite(ms) & (ms > 0)
    if not is_valid.all():
        row = int(is_valid.argmin())
        raise ValueError(
            f"A timing must be a positive number of ms, but timing {row + 1} is {ms[row]:g}. "
            "Correct it or leave it out."
        )
    return ms


def export_probes(
    subjects: Iterable[CountedModel], folder: Path, settings: TimingSettings, provider: str = CPU
) -> list[str]:
    """Write each model, their features, an empty table of timings and a script that fills it in.

    If it fails, it leaves nothing behind.

    Returns:
        The names of the probes. A model that fails to export is left out, with a warning.
    """
    from nas_surrogate.latency.export import MeasurementError, export

    if (folder / MANIFEST).exists() or (folder / TIMINGS).exists():
        raise ValueError(
            f"{str(folder)!r} already holds probes or timings, which would be lost. "
            "Choose a new folder."
        )
    nearest = next(one for one in (folder, *folder.absolute().parents) if one.exists())
    probes = {}
    with tempfile.TemporaryDirectory(dir=nearest, prefix=".") as name:
        draft = Path(name)
        for index, subject in enumerate(subjects):
            path = draft / f"probe_{index:03}.onnx"
            try:
                export(subject, path, settings.precision or "fp32", provider=provider)
                probes[path.stem] = to_record(subject.features)
            except MeasurementError as error:
                path.unlink(missing_ok=True)
                warnings.warn(f"Model {index + 1} is left out. {error}", stacklevel=2)
        if not probes:
            raise ValueError("No model could be exported. The warnings above say why.")
        manifest = {"settings": dataclasses.asdict(settings), "probes": probes}
        _FORMAT.write(draft / MANIFEST, manifest)
        (draft / TIMINGS).write_text("probe,ms\n" + "".join(f"{probe},\n" for probe in probes))
        shutil.copyfile(Path(__file__).with_name(SCRIPT), draft / SCRIPT)
        folder.mkdir(parents=True, exist_ok=True)
        for path in draft.iterdir():
            path.replace(folder / path.name)
    return list(probes)


def probe_column(timings: TimingsTable) -> str | None:
    """The column that names each timing's probe."""
    return find_name(timings.table.columns, "probe", "model", "name", "file")


def match_probes(timings: TimingsTable, folder: Path) -> tuple[list[Features], TimingSettings]:
    """The features of each timing's probe, and what is known of the settings."""
    if not (folder / MANIFEST).is_file():
        raise ValueError(
            f"{str(folder)!r} has no {MANIFEST}. Give the folder that the probes were exported to."
        )
    exported, probes = _FORMAT.read(folder / MANIFEST, _parse)
    column = probe_column(timings)
    if column is None:
        raise ValueError(
            "The timings need a column named probe, with each file's name, but besides the ms "
            f"they have {list(timings.table.columns)}. Start from the exported {TIMINGS}."
        )
    # A Windows path takes both kinds of slash.
    names = [PureWindowsPath(str(cell)).stem.lower() for cell in timings.table[column]]
    if unknown := [name for name in names if name not in probes]:
        raise ValueError(
            f"The timings name {unknown[0]!r}, which is not one of the probes in {str(folder)!r}. "
            f"Their names are like {next(iter(probes), '')!r}."
        )
    stated = timings.settings()
    if differences := exported.differences(stated):
        raise ValueError(
            f"The probes were exported with {differences[0]} as the timings say. "
            "Export them again with that setting."
        )
    return [probes[name] for name in names], exported.filled_from(stated)


def _parse(document: Mapping[str, Any]) -> tuple[TimingSettings, dict[str, Features]]:
    probes = {k: from_record(v) for k, v in check_mapping("probes", document["probes"]).items()}
    return TimingSettings.from_json(document["settings"]), probes
