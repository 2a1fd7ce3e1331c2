"""Run a test file's function as both ranks of a real process group."""

import datetime
import os
import subprocess
import sys

import torch.distributed as dist


def start(script, folder):
    """Run a script that calls `join` in two processes. Gives what each wrote to stderr."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    commands = ([sys.executable, script, rank, folder / "store"] for rank in "01")
    processes = [subprocess.Popen(x, env=environment, stderr=subprocess.PIPE, text=True) for x in commands]
    errors = [process.communicate(timeout=600)[1] for process in processes]
    assert [process.returncode for process in processes] == [0, 0], "\n".join(errors)
    return errors


def join(work):
    """In one of those processes, call `work` with its rank."""
    rank, store = int(sys.argv[1]), sys.argv[2]
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(minutes=2), world_size=2, rank=rank)
    work(rank)
    dist.destroy_process_group()
    # torch.compile keeps a group that it has traced, and so gloo's threads. One that frees the last
    # collective's tensors while the interpreter shuts down aborts the process.
    sys.stderr.flush()
    os._exit(0)
