"""Fit the cost model's correction to the timings that `time_tilings.py` wrote. It needs no GPU.

    python scripts/fit_cost_model.py dense      # writes schedules/heuristics/correction_dense.npz
    python scripts/fit_cost_model.py others     # and that for grouped, sparse, narrow and 32-bit operands
    python scripts/fit_cost_model.py --check    # leaves out a fifth of the products, and only reports on them

Either fit learns from all the timings, as the families have much in common.

The model only has to rank a product's tilings, and above all its fast ones. So an error counts by its
tiling's speed, and mostly as far as it differs from that of the others.
"""

import argparse
import gzip
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from cutebuild.schedules import resolve
from cutebuild.schedules.heuristics import correction, cost
from cutebuild.schedules.heuristics.candidates import Tiling
from cutebuild.schedules.heuristics.inputs import CostInputs

TIMINGS = Path(__file__).with_name("timings")
WIDTH, PRODUCTS_A_STEP, RATE = 64, 32, 1e-2
ABSOLUTE = 0.2  # how much the error that a product's tilings share counts
SCALE = 0.1  # of the network's output, so that it starts near no correction


class Product(NamedTuple):
    family: str
    features: torch.Tensor  # a row for each tiling
    modelled: torch.Tensor  # the logarithms of its clocks
    timed: torch.Tensor
    identities: np.ndarray


def read(path: Path) -> Iterator[Product]:
    head, *runs = map(json.loads, gzip.decompress(path.read_bytes()).splitlines())
    draft = resolve.begin(head["request"])[1]
    inputs = CostInputs.of(draft.plan)
    tilings = [Tiling(*(tuple(x) if isinstance(x, list) else x for x in each)) for each in head["tilings"]]
    every = cost.stack(cost.profile(inputs.variant(x.swap_ab, x.mma), x) for x in tilings)
    for (m, n, *rest), chosen, times in runs:
        own = cost.Profile(*(column[chosen] for column in every))
        terms = cost.terms(inputs.board, own, *((n, m) if draft.request.swap_ab else (m, n)), *rest)
        timed = np.multiply(times, inputs.board.megahertz)
        parts = correction.features(own, terms)[:, 0], np.log(terms["total"][:, 0]), np.log(timed)
        features, modelled, timed = (torch.tensor(x, dtype=torch.float32) for x in parts)
        yield Product(path.name.split(".")[0], features, modelled, timed, correction.identities(own))


def fit(products: list[Product], steps: int) -> dict[str, np.ndarray]:
    every = torch.cat([x.features for x in products])
    mean, spread = every.mean(0), every.std(0).clamp(min=1e-3)
    sizes = every.shape[1], *[WIDTH] * (correction.LAYERS - 1), 1
    layers = torch.nn.ModuleList(map(torch.nn.Linear, sizes, sizes[1:]))
    optimizer = torch.optim.AdamW(layers.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, total_steps=steps)
    inputs = [(x.features - mean) / spread for x in products]
    targets = [x.timed - x.modelled for x in products]
    weights = [(2 * (x.timed.min() - x.timed)).exp() for x in products]
    for _ in range(steps):
        batch = torch.randint(len(products), (PRODUCTS_A_STEP,)).tolist()
        values, target, weight = (torch.cat([each[i] for i in batch]) for each in (inputs, targets, weights))
        owner = torch.repeat_interleave(torch.tensor([len(targets[i]) for i in batch]))
        for i, layer in enumerate(layers):
            values = layer(values.relu() if i else values)
        error = SCALE * values[:, 0] - target
        sums, counts = (torch.zeros(len(batch)).index_add(0, owner, x) for x in (weight * error, weight))
        own, whole = ((x.square() + 1e-4).sqrt() for x in (error - (sums / counts)[owner], error))
        optimizer.zero_grad()
        (weight * (own + ABSOLUTE * whole)).mean().backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        matrices, biases = [x.weight.T for x in layers], [x.bias for x in layers]
        matrices[0] = matrices[0] / spread[:, None]
        biases[0] = biases[0] - mean @ matrices[0]
        matrices[-1], biases[-1] = SCALE * matrices[-1], SCALE * biases[-1]
    found = {"least": every.amin(0), "most": every.amax(0)}
    found |= {f"w{i}": x for i, x in enumerate(matrices)} | {f"b{i}": x for i, x in enumerate(biases)}
    return {name: x.detach().contiguous().numpy() for name, x in found.items()}


def report(products: list[Product], weights: dict[str, np.ndarray]) -> None:
    """How far the first choice is behind the fastest tiling that was timed, by geometric mean."""
    for family in dict.fromkeys(x.family for x in products):
        behind = []
        for _, features, modelled, timed, _ in (x for x in products if x.family == family):
            corrected = modelled + torch.from_numpy(correction.logarithms(features.numpy(), weights))
            behind.append([timed[x.argmin()] - timed.min() for x in (modelled, corrected)])
        before, after = np.expm1(np.mean(behind, 0))
        print(f"{family:12} {len(behind):4} products: {before:.1%} uncorrected, {after:.1%} corrected")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("fit", nargs="?", choices=correction.FITS, help="the one to replace")
    task.add_argument("--check", action="store_true")
    parser.add_argument("--steps", type=int, default=45000)
    options = parser.parse_args()
    torch.manual_seed(0)
    products = [x for path in sorted(TIMINGS.glob("*.jsonl.gz")) for x in read(path)]
    fitted = fit([x for i, x in enumerate(products) if i % 5 or not options.check], options.steps)
    report(products[::5] if options.check else products, fitted)
    if not options.check:
        fitted["timed"] = np.unique(np.concatenate([x.identities for x in products]))
        np.savez(str(correction.FITS[options.fit]), allow_pickle=False, **fitted)
