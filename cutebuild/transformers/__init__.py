"""Importing this gives transformers a quantiser and an experts implementation, both named "cutebuild"."""

from cutebuild.nn import experts as _experts  # noqa: F401
from cutebuild.transformers.quantizer import CutebuildConfig as CutebuildConfig
