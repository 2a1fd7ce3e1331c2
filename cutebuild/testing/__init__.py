"""The checks that cutebuild's own tests use, for your parts and kernels. `strategies` needs Hypothesis."""

from cutebuild.testing.check import assert_correct

__all__ = ["assert_correct"]
