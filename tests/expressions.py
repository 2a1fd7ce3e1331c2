"""Epilogues that between them use every kind of node. A cast follows only exact arithmetic."""

from cutebuild import epilogue as e


@e.function
def softsign_squared(x, width):
    return x * x / (x * x + width)


_gate, _up = e.gate_and_up(e.amax(e.acc + e.tensor("wide", "bf16"), "largest"), interleaved=True)

EXPRESSIONS = {
    "row_scales": e.acc * e.column_vector("x") * e.row_vector("y", "bf16"),
    "residual": e.gelu(e.acc) * e.scalar("gain") + e.tensor("residual", "f16"),
    "clamped": e.clamp(e.acc - e.column_vector("shift", "s8"), -4, e.device_scalar("top", "f16")) / 4,
    "casts": e.cast(e.acc, "e4m3") + e.cast(e.acc, "s8") - abs(e.cast(e.acc, "bf16")),
    "curves": e.tanh(e.acc / 8) + e.sigmoid(-e.acc) * e.exp(-e.relu2(e.acc / 16)),
    "own_function": softsign_squared(e.acc, 2) + e.relu(e.acc),
    "pre_activation": e.amax(e.silu(e.store(e.acc, "before", "bf16")), "largest"),
    "row_amax": e.store(e.amax(e.acc + e.row_vector("y", "e4m3"), "largest", per_row=True), "copy", "e5m2"),
    "scaled_swiglu": e.swiglu(e.store(e.acc * e.row_vector("y"), "before", "f32")) + e.row_vector("after"),
    "limited_swiglu": e.swiglu(
        e.store(e.acc, "before", "f16"), interleaved=True, alpha=1.702, beta=1, limit=7
    ),
    "reglu": e.relu(_gate) * _up * e.tensor("narrow"),
}
