"""What a quantiser's kernel is told. The host reads this too, so it imports no compiler."""

from typing import NamedTuple

RUN = 16  # consecutive elements that one thread converts
WARP_COLUMNS = 16 * RUN
WARPS_DOWN = 16  # that share 128 rows, which is the height of a tile of scales
WARPS = 4  # in a CTA
RESIDENT_CTAS = 8  # of an SM, in the search for a global scale

# Pitches are in bytes. A share is one warp's work: 8 rows by WARP_COLUMNS.
ARGUMENTS = {
    **dict.fromkeys(("rows", "columns", "shares", "ctas", "carry"), "i32"),  # carry: see spec.scaling
    **dict.fromkeys(("x", "x_step", "x_pitch", "x_batch_pitch"), "i64"),
    **dict.fromkeys(("data", "data_pitch", "data_batch_pitch", "scales"), "i64"),
    **dict.fromkeys(("global_scale", "global_scale_pitch", "global_scale_batch_pitch"), "i64"),
}


class Job(NamedTuple):
    target: str
    source: str  # "f32", "bf16" or "f16"
    aligned: bool  # rows are contiguous whole runs on 16-byte boundaries; otherwise any view will do
    format: str | None  # None: only find NVFP4's global scale
