"""What a kernel and a quantised tensor say of themselves, and the progress of a compile."""

import io
import sys

import torch

import cutebuild as cb
from cutebuild.runtime.progress import progress_bar


def test_a_gemm_prints_its_epilogue():
    assert "relu" in repr(cb.build_gemm(arch="sm90", a="bf16", c="bf16", bias="bf16", epilogue="relu"))


def test_a_quantized_prints_its_scales_and_its_size():
    text = repr(cb.quantize(torch.ones(128, 64), "nvfp4"))
    assert "ue4m3 for each 1x16 block" in text and f"bytes={128 * 32 + 128 * 4 + 4}" in text


def test_machine_code_names_our_source_only_with_line_information(monkeypatch):
    plain = cb.build_gemm(arch="sm90")
    assert "HGMMA" in plain.sass and ".py" not in plain.sass
    monkeypatch.setenv("CUTEBUILD_LINE_INFO", "1")
    assert "collectives/" in cb.build_gemm(arch="sm90").sass


def test_progress_counts_on_a_terminal_and_is_silent_in_a_pipe(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    for stream in (pipe := io.StringIO(), terminal := Terminal()):
        monkeypatch.setattr(sys, "stderr", stream)
        with progress_bar("Compiling", total=12, mininterval=0) as bar:
            bar.update()
    assert "1/12" in terminal.getvalue() and not pipe.getvalue()
