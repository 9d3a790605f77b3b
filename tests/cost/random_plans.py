"""Estimates, explains and reports seeded random programs under odd strategies. None that compiles may crash.

python -m tests.cost.random_plans 1000 [first seed]
"""

import math
import sys
import tempfile
import traceback
import warnings
from dataclasses import replace
from pathlib import Path

import torch

import autopar as ap
from autopar.ir.strategy import SCHEDULES
from tests.random_programs import Draft
from tests.support import Tensors, parallelized, sgd

CLUSTERS = [None, ap.Cluster(devices_per_host=2, overlap=0.5), ap.Cluster(devices_per_host=3, double_flops=1e6)]


def some_strategy(rng, mesh):
    options = {"bucket_bytes": rng.choice([64, 2**20]), "cluster": rng.choice(CLUSTERS), "auto": rng.random() < 0.15}
    options |= {"microbatches": rng.choice([1, 2, 2, 3, 4]), "independent_microbatches": rng.random() < 0.5}
    if "dp" in mesh.names and rng.random() < 0.3:
        kind = rng.choice([{}, {"peers": "shift_one"}, {"precision": "uint8"}])
        options["sync"] = ap.Decentralized(interval=rng.randint(1, 2), hierarchical=rng.random() < 0.3, **kind)
    elif "dp" in mesh.names:
        options["zero"] = rng.randrange(4)
    return ap.Strategy(schedule=rng.choice(SCHEDULES), **options)


def compiled(seed):
    """None if the program is refused."""
    draft = Draft(seed)
    rng, draft.scope["math"] = draft.rng, math
    for _ in range(rng.randint(2, 8)):
        draft.grow()
        if rng.random() < 0.1:
            draft.add(f"F.dropout({draft.values[-1]}, 0.5)")
    exec(draft.source(), draft.scope)
    loss = ap.recompute(draft.scope["loss"]) if rng.random() < 0.3 else draft.scope["loss"]
    mesh = draft.scope["mesh"] = ap.Mesh(pp=rng.choice([1, 1, 2, 2, 3]), **draft.sizes)
    model = Tensors(**draft.weights)
    for weight in [*model.parameters()][1:]:
        weight.requires_grad_(rng.random() < 0.9)
    optimizer = rng.choice([sgd, torch.optim.AdamW, torch.optim.Adafactor, lambda _: None])(model.parameters())
    options = {"optimizer": optimizer, "precision": rng.choice([None, None, "bf16", "fp16"])}
    options |= {"clip_norm": 1} if optimizer and rng.random() < 0.3 else {}
    strategy = some_strategy(rng, mesh)
    if strategy.zero and seed % 2:  # Two replicas of these ranks.
        strategy, sizes = replace(strategy, zero_group=draft.sizes["dp"]), dict(zip(mesh.names, mesh.shape))
        mesh = draft.scope["mesh"] = ap.Mesh(**sizes | {"dp": 2 * sizes["dp"]})
    specs = {} if strategy.sync else draft.specs
    # The program's shapes are written out, so a part of the batch that is traced alone must have just those.
    parts = (strategy.microbatches if strategy.independent_microbatches else 1) * (
        draft.sizes["dp"] if strategy.sync else 1
    )
    batch = [torch.cat([x] * parts) if x.shape[:1] == draft.batch[0].shape[:1] else x for x in draft.batch]
    try:
        return parallelized(model, loss, mesh, specs, inputs=batch, strategy=strategy, **options)
    except (ap.PlanError, ap.SpecError, ap.TraceError):
        return None


def check(seed, folder):
    with warnings.catch_warnings(action="ignore", category=ap.AutoparWarning):
        program = compiled(seed)
    if program is None:
        return False
    estimate = program.estimate()
    parts = estimate.compute_seconds + estimate.exposed_seconds + estimate.bubble_seconds
    assert math.isclose(estimate.step_seconds, parts) and min(estimate.memory.values()) >= 0
    sizes = dict(zip(program.mesh.names, program.mesh.shape))
    assert estimate.peak_formula.subs(sizes) == estimate.peak_bytes
    assert abs(estimate.comm_formula.subs(sizes) - estimate.comm_bytes) <= 1
    program.explain()
    program.report(Path(folder, "report.html"))
    return True


def main(count, first=0):
    failed, checked = [], 0
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(first, first + count):
            try:
                checked += check(seed, folder)
            except Exception:
                failed.append(seed)
                print(f"seed {seed}:", traceback.format_exc(limit=-3))
    print(f"{checked} of {count} random programs compile and are costed; these seeds crash: {failed}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
