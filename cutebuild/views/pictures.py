"""A plan's budgets, warps and tile as SVG."""

from __future__ import annotations

from html import escape

from cutebuild.spec import geometry
from cutebuild.spec.plan import Plan
from cutebuild.spec.swap import letter
from cutebuild.views import facts
from cutebuild.views.facts import Bar

WIDTH, MARGIN = 760, 10
_CHARACTER = 6.6  # the width of one, on average
COLOURS = {
    "a": "#56b4e9",
    "b": "#e69f00",
    "scales": "#cc79a7",
    "metadata": "#b39ddb",
    "d": "#4cbf9b",
    "d2": "#a6dfcd",
    "shared": "#f0e442",
    "own": "#d55e00",
    "other": "#999999",
    "free": "#f2f2f2",
}


def box(x: float, y: float, width: float, height: float, kind: str, label: str = "") -> str:
    size = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"'
    rect = f'<rect {size} fill="{COLOURS[kind]}" stroke="#fff"/>'
    fits = label and len(label) * _CHARACTER < width and height > 12
    return rect + text(x + width / 2, y + height / 2 + 4, label, "middle") if fits else rect


def text(x: float, y: float, words: str, anchor: str = "start", weight: str = "normal") -> str:
    return (
        f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" font-weight="{weight}">{escape(words)}</text>'
    )


def svg(height: float, parts: list[str]) -> str:
    """On white, so that it reads the same in a dark theme."""
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height:.0f}" font-size="12" '
        f'font-family="sans-serif"><rect width="100%" height="100%" fill="#fff"/>{"".join(parts)}</svg>'
    )


def budget(bar: Bar) -> str:
    scale, used = (WIDTH - 2 * MARGIN) / bar.capacity, sum(each.size for each in bar.segments)
    parts = [
        text(MARGIN, 18, f"{bar.title}: {used:,} of {bar.capacity:,} {bar.unit}", weight="bold"),
        box(MARGIN, 26, WIDTH - 2 * MARGIN, 30, "free"),
    ]
    start, x, y = float(MARGIN), float(MARGIN), 74
    for label, size, kind, count in bar.segments:
        width = size * scale / count
        parts += [box(start + i * width, 26, width, 30, kind, label) for i in range(count)]
        start += size * scale
        legend = f"{label}: {count} × {size // count:,}" if count > 1 else f"{label}: {size:,}"
        if x + 16 + len(legend) * _CHARACTER > WIDTH:
            x, y = MARGIN, y + 18
        parts += [box(x, y - 10, 12, 12, kind), text(x + 16, y, legend)]
        x += 28 + len(legend) * _CHARACTER
    return svg(y + 10, parts)


def pipeline(plan: Plan) -> str:
    parts = [text(MARGIN, 18, "Warps and pipeline", weight="bold")]
    roles = facts.roles(plan)
    width = min(160, 440 / len(roles))
    gap = (WIDTH - 2 * MARGIN - len(roles) * width) / (len(roles) - 1)
    for i, (role, kind) in enumerate(zip(roles, ("a", *["b"] * (len(roles) - 2), "d"), strict=True)):
        x = MARGIN + i * (width + gap)
        middle, end = x + width / 2, x + width + gap
        parts += [box(x, 28, width, 52, kind), text(middle, 50, role.warps, "middle", "bold")]
        parts.append(text(middle, 67, role.does, "middle"))
        if role.hands_over:
            parts.append(
                f'<path d="M{x + width + 4} 60H{end - 4}m-7 -4l7 4l-7 4" fill="none" stroke="#333"/>'
            )
            parts.append(text(end - gap / 2, 50, role.hands_over, "middle"))
    return svg(90, parts)


def tile(plan: Plan) -> str:
    """The operands above and beside D, each cut as the CTAs load it, and D as the warps hold it."""
    (rows, columns), ctas, (down, across) = geometry.cta_tile(plan), plan.cta_group, plan.warp_grid
    height, width = max(160 * rows / max(plan.tile[:2]), 40), max(220 * columns / max(plan.tile[:2]), 110)
    left, top, (a, b) = MARGIN + 66, 56, (letter(plan, x) for x in "ab")
    parts = [
        text(
            MARGIN,
            18,
            f"The {plan.tile[0]}x{columns} tile of D{', transposed' * plan.swap_ab}",
            weight="bold",
        )
    ]
    for cta in range(ctas):
        y, own = top + cta * height, (f", CTA {cta}" if ctas == 2 else "")
        parts.append(box(left + cta * width / ctas, 28, width / ctas, 24, b, f"{b.upper()}{own}"))
        parts.append(box(MARGIN, y, 62, height, a, f"{a.upper()}{own}"))
        for warp in range(down * across):
            at = left + warp // down * width / across, y + warp % down * height / down
            parts.append(box(*at, width / across, height / down, ("d", "d2")[cta], f"warp {warp}"))
    lines = facts.split(plan)
    parts += [text(left + width + 20, 44 + 20 * i, line) for i, line in enumerate(lines)]
    return svg(max(top + ctas * height, 30 + 20 * len(lines)) + MARGIN, parts)
