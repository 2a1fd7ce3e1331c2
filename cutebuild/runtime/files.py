"""Kernels and bundles as zip files, which are checked as they are read."""

from __future__ import annotations

import json
import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

MAX_MEMBER_BYTES = 64 << 20  # a kernel takes well under one MB
_MAX_RATIO = 64  # of unpacked bytes to the file's. PTX packs to about a twentieth
_ALWAYS_ALLOWED = 1 << 20


class DamagedKernel(ValueError):
    """A file that does not hold kernels which this release can run."""


@contextmanager
def opened(
    content: IO[bytes], name: object, what: str, manifest_name: str, version: int
) -> Iterator[tuple[Callable[[str], bytes], dict[str, Any]]]:
    """A function that reads a zip file's members, and its manifest. An error in the block means damage."""
    allowed = _ALWAYS_ALLOWED + _MAX_RATIO * content.seek(0, os.SEEK_END)

    def read(member: str) -> bytes:
        nonlocal allowed
        entry = archive.getinfo(member)
        if entry.file_size > (limit := min(allowed, MAX_MEMBER_BYTES)):
            raise DamagedKernel(
                f"{name} is not a cutebuild {what}: its {member} unpacks to {entry.file_size:,} bytes, and "
                f"the limit for a file of its size is {limit:,}"
            )
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{member} is packed by another method than deflate")  # which unpack unbounded
        allowed -= entry.file_size
        with archive.open(entry) as stream:  # checks the CRC at the member's end
            return stream.read(entry.file_size + 1)

    try:
        with zipfile.ZipFile(content) as archive:
            manifest = json.loads(read(manifest_name))
            if manifest["version"] > version:
                raise DamagedKernel(
                    f"{name} has format version {manifest['version']}, and this release reads up to "
                    f"{version}: upgrade cutebuild"
                )
            yield read, manifest
    except DamagedKernel:
        raise
    except Exception as error:
        raise DamagedKernel(f"{name} is damaged, or is not a cutebuild {what} ({error})") from None
