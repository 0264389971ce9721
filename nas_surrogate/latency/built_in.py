"""The built-in device profiles, and the ways in which a user names a device."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TypeAlias

from nas_surrogate.latency.from_formula import profile_from_formula
from nas_surrogate.latency.profile import DeviceProfile
from nas_surrogate.surrogates.base import Surrogate, read_surrogate
from nas_surrogate.surrogates.formula import Formula, GroupedFormula

Device: TypeAlias = Surrogate | str | os.PathLike[str]

PHONES = ("23106rn0da", "redmi-note-9-pro", "sm-f926b", "sm-p613", "stk-l21")
BACKENDS = ("cpu", "gpu", "npu")

# Each name, and its file within the package.
PROFILES = {
    **{f"latency-{unit}": f"latency/published/latency-{unit}.json" for unit in BACKENDS},
    **{f"{p}-{unit}": f"latency/phones/{p}-{unit}.json" for p in PHONES for unit in BACKENDS},
}

_KINDS: dict[str, type[Surrogate]] = {c.kind: c for c in (DeviceProfile, Formula, GroupedFormula)}


def as_profile(device: Device) -> DeviceProfile:
    """The profile that a user means by a profile, a formula in ms, a path or a built-in name."""
    if isinstance(device, str) and device in PROFILES:
        device = Path(__file__).parents[1] / PROFILES[device]
    if isinstance(device, str | os.PathLike):
        path = os.path.expanduser(device)
        if not os.path.isfile(path):
            raise ValueError(
                f"{os.fspath(device)!r} is neither a file nor a built-in device. Make a profile "
                f"with `nas-surrogate calibrate`, or give one of: {', '.join(PROFILES)}."
            )
        device = read_surrogate(Path(path), _KINDS)
    if isinstance(device, DeviceProfile):
        return device
    if isinstance(device, Formula) and device.card.units == "ms":
        return profile_from_formula(device)
    if isinstance(device, GroupedFormula) and device.card.units == "ms":
        raise ValueError(
            f"{device.card.name!r} has a formula for each {device.column}, but a limit is for one. "
            f"Pass one of them, such as .formulas[{next(iter(device.formulas))!r}], or its file."
        )
    if isinstance(device, Surrogate):
        raise ValueError(
            f"{device.card.name!r} is a surrogate of {device.card.target}, not a device profile. "
            "Make one with calibrate_device or `nas-surrogate calibrate`."
        )
    raise TypeError(f"A device must be a profile, its path or a built-in name, but got {device!r}.")
