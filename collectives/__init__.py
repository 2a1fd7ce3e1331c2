"""The parts of a kernel, and what it takes to write one or to use ours in a kernel of your own.

The descriptions are pure Python. The names of device code load on first use, as they import the CuTe DSL.
"""

from cutebuild.spec.exports import from_stub

__getattr__, __dir__ = from_stub(globals())
__all__ = __dir__()
