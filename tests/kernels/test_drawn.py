"""Whatever `select` accepts compiles and gives the right answer: requests drawn from the whole space."""

from functools import cache

import pytest
from chips import OLDER
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from proving import label, prove

from cutebuild.testing.families import FAMILIES
from cutebuild.testing.strategies import legal_requests, sample

SWEEP = 200


@pytest.mark.parametrize("arch", ["sm100", "sm120"])
@settings(max_examples=2, phases=[Phase.generate])
@given(data=st.data())
def test_a_drawn_request(chip, arch, data):
    prove(chip, data.draw(legal_requests(arch=arch)), seed=data.draw(st.integers(0, 99)))


HOPPER = sample(10, family="dense", arch="sm90")


@pytest.mark.parametrize(
    "seed",
    [pytest.param(i, id=label(x), marks=() if i < 3 else pytest.mark.sweep) for i, x in enumerate(HOPPER)],
)
def test_a_drawn_hopper_request(chip, seed):
    """A fixed list, so that a GPU host with no compiler finds these very kernels in its cache."""
    prove(chip, HOPPER[seed], seed=seed)


@cache
def swept(family):
    """They take seconds to draw, which a run without the sweep should not spend on collecting them."""
    return sample(SWEEP, family=family, arch=None)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("family", "seed"), [pytest.param(x, i, id=f"{x}{i}") for x in FAMILIES for i in range(SWEEP)]
)
def test_sweep(chip, family, seed):
    print(request := swept(family)[seed])
    prove(chip, request, seed=seed)


CHIP_SWEEPS = {"sm107": ["sm107"], "older": OLDER, "others": ["sm110", "sm100f", "sm120f"]}


@cache
def swept_on(arch, count):
    return sample(count, arch=arch)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("group", "seed"), [pytest.param(x, i, id=f"{x}-{i}") for x in CHIP_SWEEPS for i in range(SWEEP)]
)
def test_sweep_of_chips(chip, group, seed):
    chips = CHIP_SWEEPS[group]
    place, which = divmod(seed, len(chips))
    print(request := swept_on(chips[which], -(-SWEEP // len(chips)))[place])
    prove(chip, request, seed=seed)
