"""Whatever `select` accepts compiles and gives the right answer: requests drawn from the whole space."""

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from proving import label, prove

from cutebuild.testing.families import FAMILIES
from cutebuild.testing.strategies import legal_requests, sample

SWEEP = 200


@pytest.mark.parametrize("arch", ["sm100", "sm120"])
@settings(max_examples=8, phases=[Phase.generate])
@given(data=st.data())
def test_a_drawn_request(chip, arch, data):
    prove(chip, data.draw(legal_requests(arch=arch)), seed=data.draw(st.integers(0, 99)))


def drawn(count, family, arch=None, seed=0):
    requests = sample(count, seed=seed, family=family, arch=arch)
    return [
        pytest.param(i, request, id=f"{family}{i}-{label(request)}") for i, request in enumerate(requests)
    ]


@pytest.mark.parametrize(("seed", "request_"), drawn(10, "dense", "sm90"))
def test_a_drawn_hopper_request(chip, seed, request_):
    """A fixed list, so that a GPU host with no compiler finds these very kernels in its cache."""
    prove(chip, request_, seed=seed)


@pytest.mark.sweep
@pytest.mark.parametrize(("seed", "request_"), [case for family in FAMILIES for case in drawn(SWEEP, family)])
def test_sweep(chip, seed, request_):
    prove(chip, request_, seed=seed)
