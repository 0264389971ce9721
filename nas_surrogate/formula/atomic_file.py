"""Files that are replaced whole or not at all."""

from __future__ import annotations

import os
import shutil
import uuid
from pathlib import Path


def write_atomically(path: Path, data: bytes) -> None:
    """Write ``data``, leaving any old file whole if that fails."""
    target = path.resolve()  # Replace what a link points to, not the link.
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise ValueError(
            f"{str(path)!r} is a device or a pipe, which saving would replace. Name a file."
        )
    draft = target.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    except OSError as error:
        # The caller never heard of the draft's name.
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        draft.unlink(missing_ok=True)
