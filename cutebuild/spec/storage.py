"""Writing a file whole or not at all."""

from __future__ import annotations

import os
import shutil
import uuid
from pathlib import Path


def write(path: str | os.PathLike[str], content: bytes) -> None:
    """If this fails, the old file stays. As with `open`, a link is followed and a file keeps its mode."""
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device cannot be replaced
        Path(path).write_bytes(content)
        return
    target = Path(os.path.realpath(path))
    partial = target.parent / f".{uuid.uuid4().hex}.partial"
    try:
        with partial.open("xb") as file:
            if target.exists():
                target.open("ab").close()  # raises if the file is read-only
                shutil.copymode(target, partial)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        partial.unlink(missing_ok=True)
