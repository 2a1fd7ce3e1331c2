"""Programmatic dependent launch: a kernel may start before the stream's previous one has ended."""

from cutlass import cute

from cutebuild.collectives import target

is_available = target.has_sm90_instructions


def wait() -> None:
    """Until the previous kernel has ended, and its writes can be read."""
    if is_available():
        cute.arch.griddepcontrol_wait()


def admit_next() -> None:
    if is_available():
        cute.arch.griddepcontrol_launch_dependents()
