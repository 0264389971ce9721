"""Probes for a device that cannot run this package: ONNX files out, a table of timings back."""

from __future__ import annotations

import dataclasses
import shutil
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any

from nas_surrogate._internal.checks import check_mapping
from nas_surrogate._internal.files import FileFormat
from nas_surrogate.features import Features
from nas_surrogate.latency.feature_records import from_record, to_record
from nas_surrogate.latency.settings import TimingSettings
from nas_surrogate.latency.timings_table import Timings
from nas_surrogate.tables import find_column

if TYPE_CHECKING:
    from nas_surrogate.latency.export import Subject

MANIFEST = "probes.json"
TIMINGS = "timings.csv"
SCRIPT = "time_probes.py"

_FORMAT = FileFormat("nas-surrogate-probes", "a list of probes", ("settings", "probes"))


def export_probes(subjects: Iterable[Subject], folder: Path, settings: TimingSettings) -> list[str]:
    """Write each model, their features, an empty table of timings and a script that fills it in.

    If it fails, it leaves nothing behind.

    Returns:
        The names of the probes. A model that fails to export is left out, with a warning.
    """
    if (folder / MANIFEST).exists() or (folder / TIMINGS).exists():
        raise ValueError(
            f"{str(folder)!r} already holds probes or timings, which would be lost. "
            "Choose a new folder."
        )
    new_folders = [one for one in (folder, *folder.parents) if not one.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    before = set(folder.iterdir())
    try:
        return _write_probes(subjects, folder, settings)
    except BaseException:
        for path in set(folder.iterdir()) - before:
            if path.name.startswith("probe_") or path.name in (MANIFEST, TIMINGS, SCRIPT):
                path.unlink()
        for one in new_folders:
            with suppress(OSError):  # Something else may have been put there meanwhile.
                one.rmdir()
        raise


def _write_probes(subjects: Iterable[Subject], folder: Path, settings: TimingSettings) -> list[str]:
    from nas_surrogate.latency.export import MeasurementError, export

    probes = {}
    for index, subject in enumerate(subjects):
        path = folder / f"probe_{index:03}.onnx"
        try:
            export(subject, path, settings.precision or "fp32")
            probes[path.stem] = to_record(subject.features)
        except MeasurementError as error:
            path.unlink(missing_ok=True)
            warnings.warn(f"Model {index + 1} is left out. {error}", stacklevel=2)
    if not probes:
        raise ValueError("No model could be exported. The warnings above say why.")
    _FORMAT.write(folder / MANIFEST, {"settings": dataclasses.asdict(settings), "probes": probes})
    (folder / TIMINGS).write_text("probe,ms\n" + "".join(f"{name},\n" for name in probes))
    shutil.copyfile(Path(__file__).with_name(SCRIPT), folder / SCRIPT)
    return list(probes)


def probe_column(timings: Timings) -> str | None:
    """The column that names each timing's probe."""
    return find_column(timings.table, "probe", "model", "name", "file")


def match_probes(timings: Timings, folder: Path) -> tuple[list[Features], TimingSettings]:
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
    probes = check_mapping("probes", document["probes"])
    return TimingSettings.from_json(document["settings"]), {
        k: from_record(v) for k, v in probes.items()
    }
