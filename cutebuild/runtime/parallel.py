"""Filling the kernel cache on every core. The compiler holds one lock in a process, so this takes processes.

They run this module, not `multiprocessing`, which would run the caller's script again in each.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from rich.console import Console
from rich.progress import Progress

from cutebuild.runtime.cache import entry_path, kernel_for
from cutebuild.runtime.compile import require_compiler
from cutebuild.runtime.kernel import Program

_WORTH_A_PROCESS = 3  # kernels: importing the compiler takes about as long as compiling so many
_MOST_PROCESSES = 16


def progress_bar() -> Progress:
    console = Console(stderr=True)
    return Progress(console=console, transient=True, disable=not (console.is_terminal or console.is_jupyter))


def fill_cache(programs: Sequence[Program]) -> None:
    missing = [program for program in dict.fromkeys(programs) if not entry_path(program).exists()]
    if not missing:
        return
    require_compiler(f"the cache lacks {len(missing)} of these {len(programs)} kernels")
    count = min(len(os.sched_getaffinity(0)), len(missing) // _WORTH_A_PROCESS, _MOST_PROCESSES)
    with progress_bar() as bar:
        task = bar.add_task("Compiling", total=len(missing))
        if count > 1:
            with ThreadPoolExecutor(count) as threads:
                for i in range(count):
                    threads.submit(_in_a_process, missing[i::count], lambda: bar.advance(task))
        for program in missing:  # whatever a process failed at fails again here, where the caller sees why
            if not entry_path(program).exists():
                kernel_for(program)
                bar.advance(task)


def _in_a_process(programs: Sequence[Program], finished_one: Callable[[], None]) -> None:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipe = subprocess.PIPE
    command = [sys.executable, "-P", "-m", __name__]
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment
    ) as child:
        assert child.stdin and child.stdout
        with child.stdin:
            pickle.dump(programs, child.stdin)
        for _ in child.stdout:
            finished_one()


if __name__ == "__main__":
    for each in pickle.load(sys.stdin.buffer):
        with suppress(Exception):
            kernel_for(each)
            print(flush=True)
