"""Filling the kernel cache on every core. The compiler holds one lock in a process, so this takes processes.

They run this module, not `multiprocessing`, which would run the caller's script again in each.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from cutebuild.runtime.cache import entry_path, kernel_for
from cutebuild.runtime.compile import require_compiler
from cutebuild.runtime.kernel import Program
from cutebuild.runtime.progress import progress_bar

_WORTH_A_PROCESS = 3  # kernels: importing the compiler takes about as long as compiling so many
_MOST_PROCESSES = 16


def fill_cache(programs: Sequence[Program]) -> None:
    missing = [program for program in dict.fromkeys(programs) if not entry_path(program).exists()]
    if not missing:
        return
    require_compiler(f"the cache lacks {len(missing)} of these {len(programs)} kernels")
    count = min(len(os.sched_getaffinity(0)), len(missing) // _WORTH_A_PROCESS, _MOST_PROCESSES)
    with progress_bar("Compiling", total=len(missing), unit="kernel") as bar:
        if count > 1:
            with ThreadPoolExecutor(count) as threads:
                list(
                    threads.map(partial(_in_a_process, bar.update), (missing[i::count] for i in range(count)))
                )
        else:
            for program in missing:
                kernel_for(program)
                bar.update()


def _in_a_process(finished_one: Callable[[], object], programs: Sequence[Program]) -> None:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipe = subprocess.PIPE
    command = [sys.executable, "-P", "-m", __name__]
    with tempfile.TemporaryFile() as errors:
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, env=environment) as child:
            assert child.stdin and child.stdout
            with suppress(BrokenPipeError), child.stdin:  # it has died, and is reported below
                pickle.dump(programs, child.stdin)
            for _ in child.stdout:
                finished_one()
        if child.returncode:
            errors.seek(0)
            raise RuntimeError(
                f"a process that was compiling kernels ended with status {child.returncode}:\n"
                + errors.read().decode(errors="replace")
            )


if __name__ == "__main__":
    for each in pickle.load(sys.stdin.buffer):
        kernel_for(each)
        print(flush=True)
