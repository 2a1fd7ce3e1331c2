"""The kernels around an expert layer's products, against torch's stable sort and a sum in float64."""

import pytest
import torch

import cutebuild as cb
from cutebuild.collectives.routing.job import BAD, DROPPED, MAX_EXPERTS
from cutebuild.runtime import machine, routing

sweep = pytest.mark.sweep


def draw(*shape, low, high):
    return torch.randint(low, high + 1, shape, generator=torch.Generator().manual_seed(0))


def assert_sorted(ids, experts, device):
    found = routing.sort(ids.to(device), experts, machine.current().local_gpu())
    flat = ids.flatten().long()
    is_here = (flat >= 0) & (flat < experts)
    order = flat.where(is_here, experts).argsort(stable=True)
    assert torch.equal(found.offs.cpu().long(), flat[is_here].bincount(minlength=experts).cumsum(0))
    assert torch.equal(found.rows.cpu().long(), order // ids.shape[1])
    assert torch.equal(found.places.cpu().long().flatten(), order.argsort().where(is_here, DROPPED))


@pytest.mark.parametrize(
    ("arch", "experts", "tokens", "top", "dtype"),
    [
        ("sm90", 4, 1, 1, torch.int16),
        ("sm90", 128, 16, 8, torch.int64),
        ("sm90", 128, 601, 7, torch.int32),
        pytest.param("sm90", 128, 4096, 8, torch.int64, marks=sweep),
        pytest.param("sm90", 1, 100, 1, torch.int64, marks=sweep),
        pytest.param("sm90", 1024, 300, 10, torch.int64, marks=sweep),
        pytest.param("sm100", 255, 300, 6, torch.int32, marks=sweep),
        pytest.param("sm120", MAX_EXPERTS, 300, 8, torch.int64, marks=sweep),
    ],
)
def test_pairs_are_sorted_stably(chip, arch, experts, tokens, top, dtype):
    with chip(arch) as device:
        assert_sorted(draw(tokens, top + 1, low=-1, high=experts).to(dtype)[:, :top], experts, device)


@pytest.mark.parametrize("id", [-1, 3])
def test_every_pair_may_have_one_id(chip, id):
    with chip("sm90", seed=2) as device:
        assert_sorted(torch.full((700, 2), id), 4, device)


@pytest.mark.parametrize(("id", "shown"), [(5, 5), (-2, -2), (2**32 + 1, 2**31 - 1), (-(2**40), -(2**31))])
def test_a_bad_id_is_reported_and_has_no_place(chip, id, shown):
    ids = draw(40, 2, low=0, high=3)
    ids[33, 1] = id
    with chip("sm90") as device:
        found = routing.sort(ids.to(device), 4, machine.current().local_gpu())
        assert torch.equal(found.places.cpu() == BAD, ids == id)
        assert torch.equal(found.rows.cpu().sort().values, torch.arange(80).int() // 2)
        if not chip.build_only:
            with pytest.raises(RuntimeError, match=rf"the id {shown} in experts\[33\]"):
                cb.check()


@pytest.mark.parametrize(
    ("arch", "dtype", "weight", "top", "columns"),
    [
        ("sm90", torch.bfloat16, torch.float32, 2, 1096),
        ("sm90", torch.float16, torch.bfloat16, 10, 45),
        pytest.param("sm90", torch.bfloat16, None, 8, 2880, marks=sweep),
        pytest.param("sm100", torch.float16, torch.float16, 1, 2056, marks=sweep),
        pytest.param("sm120", torch.bfloat16, torch.float32, 3, 520, marks=sweep),
    ],
)
def test_rows_are_combined(chip, arch, dtype, weight, top, columns):
    y, places = draw(30, columns, low=-64, high=64).to(dtype), draw(7, top, low=DROPPED, high=29).int()
    places[0], places[1, -1] = DROPPED, BAD
    weights = (draw(top, 7, low=-8, high=8).T / 8).where(places != DROPPED, torch.nan)
    factors = (weights if weight else torch.ones(7, top)).where(places >= 0, 0).double()
    wanted = (y.double()[places] * factors[..., None]).sum(1).index_fill(0, torch.tensor(1), torch.nan)
    with chip(arch) as device:
        given = weight and weights.to(device, weight)
        found = routing.combine(y.to(device), places.to(device), given, machine.current().local_gpu())
        torch.testing.assert_close(found.cpu(), wanted.to(dtype), rtol=0, atol=0, equal_nan=True)
