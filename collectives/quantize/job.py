"""What a quantiser's kernel is told. The host reads this too, so it imports no compiler."""

from typing import NamedTuple

from cutebuild.spec.formats import FORMATS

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
}
F32_SCALE_ARGUMENTS = dict.fromkeys(("scales_pitch", "scales_block_pitch"), "i64")
SCALE_ARGUMENTS = {
    **dict.fromkeys(("global_scale", "global_scale_pitch", "global_scale_batch_pitch"), "i64"),
    "number": "f32",  # the global scale, if its address is 0
    "kept": "i64",  # unless 0, where to copy it: one value if it has no pitches, and else one a row
}


class Job(NamedTuple):
    """`step` is "convert", "find_scale" for a tensor's global scale, or "by_rows".

    That last one finds each row's scale, and converts the row too if the format has no block scales. Its
    `shares` are the rows of all batches, and `row_warps` warps read each.
    """

    target: str
    source: str  # "f32", "bf16" or "f16"
    aligned: bool  # rows are contiguous whole runs on 16-byte boundaries; otherwise any view will do
    format: str
    step: str
    has_global_scale: bool

    @property
    def module(self) -> str:
        return "cutebuild.collectives.quantize.kernel"

    @property
    def arguments(self) -> dict[str, str]:
        """A `fault_word` of 0 reports nothing."""
        scale = SCALE_ARGUMENTS if self.has_global_scale else {}
        scale = F32_SCALE_ARGUMENTS | scale if FORMATS[self.format].is_blockwise else scale
        return ARGUMENTS | scale | ({"row_warps": "i32"} if self.step == "by_rows" else {"fault_word": "i64"})
