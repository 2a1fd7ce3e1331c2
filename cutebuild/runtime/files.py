"""Stored files: written whole or not at all, and checked as they are read."""

from __future__ import annotations

import json
import os
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any


class DamagedKernel(ValueError):
    """A file that does not hold kernels which this release can read."""


def write(path: Path, content: bytes) -> None:
    partial = path.parent / f".{uuid.uuid4().hex}.partial"
    try:
        partial.write_bytes(content)
        os.replace(partial, path)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def opened(
    content: IO[bytes], name: object, what: str, manifest_name: str, version: int
) -> Iterator[tuple[zipfile.ZipFile, dict[str, Any]]]:
    """A zip file and its manifest. What goes wrong in the block is put down to damage."""
    try:
        with zipfile.ZipFile(content) as archive:  # checks each member's CRC as it reads
            manifest = json.loads(archive.read(manifest_name))
            if manifest["version"] > version:
                raise DamagedKernel(
                    f"{name} has format version {manifest['version']}, and this release reads up to "
                    f"{version}: upgrade cutebuild"
                )
            yield archive, manifest
    except DamagedKernel:
        raise
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        LookupError,
        OSError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise DamagedKernel(f"{name} is damaged, or is not a cutebuild {what} ({error})") from None
