"""A PTX simulator for testing kernels that are meant for NVIDIA GPUs. See docs/testing.md.

It is a test tool alone: it is not in the wheel, and is no way to compute on a CPU.
"""

from ptxsim.errors import (
    BadAddress,
    Deadlock,
    Finding,
    Forbidden,
    MissingFence,
    Race,
    TooLarge,
    TransactionCount,
    Trap,
    Uninitialised,
    Unsupported,
)
from ptxsim.seam import simulating

__all__ = [
    "BadAddress",
    "Deadlock",
    "Finding",
    "Forbidden",
    "MissingFence",
    "Race",
    "TooLarge",
    "TransactionCount",
    "Trap",
    "Uninitialised",
    "Unsupported",
    "simulating",
]
