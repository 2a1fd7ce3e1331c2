"""Write the three kernels that main.cu calls: python export.py FOLDER [ARCH]."""

import sys

import cutebuild as cb


def export(folder: str, arch: str | None = None) -> None:
    cb.build_gemm(arch=arch, a="bf16").export_cpp(folder, "dense")
    cb.build_gemm(arch=arch, a="bf16", c="bf16", bias="bf16", epilogue="relu").export_cpp(folder, "fused")
    cb.build_gemm(arch=arch, a="e4m3", d="bf16").export_cpp(folder, "fp8")


if __name__ == "__main__":
    export(*sys.argv[1:])
