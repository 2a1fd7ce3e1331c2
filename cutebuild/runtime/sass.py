"""A kernel's machine code as text, from NVIDIA's nvdisasm package."""

import importlib.metadata
import subprocess
import tempfile

_PACKAGE = "nvidia-cuda-nvdisasm"


def disassemble(cubin: bytes) -> str:
    """If it was built with line information, each run of instructions names its line of source."""
    try:
        nvdisasm = importlib.metadata.distribution(_PACKAGE).locate_file("nvidia/cu13/bin/nvdisasm")
    except importlib.metadata.PackageNotFoundError:
        raise ImportError(f"machine code is listed by {_PACKAGE}: pip install 'cutebuild[sass]'") from None
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [str(nvdisasm), "--print-code", "--print-line-info", file.name]
        return subprocess.check_output(command, text=True)
