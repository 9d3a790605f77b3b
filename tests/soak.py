"""`make soak`: memory and open files stay flat over a long run, also with more shapes than the compile cache keeps."""

import argparse
import gc
import itertools
import os
import random
import sys
import time
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import autopar as ap
from autopar.program.cache import MOST_SIGNATURES
from examples.gpt import GPT

VOCABULARY, LENGTHS, REPORTS = 50, (4, 7, 12), 5
# The allocator settles by a few MiB, and caches of tensor types fill slowly up to their own limits.
MOST_MIB, MOST_KIB_A_COMPILE = 6, 10


def usage():
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return resident / 2**20, len(os.listdir("/proc/self/fd")), len(gc.get_objects())


def watch(title, program, batches, warm_up, steps):
    """Returns by how much the MiB and the open files grew after the first `warm_up` batches."""
    start, seen = time.perf_counter(), []
    for step, batch in enumerate(itertools.islice(batches, warm_up + steps), 1):
        assert program.step(batch).isfinite()
        if step >= warm_up and (step - warm_up) % (steps // REPORTS) == 0:
            mib, files, objects = usage()
            seen.append((mib, files))
            if ap.rank() == 0:
                seconds = time.perf_counter() - start
                print(f"{title:22} step {step:5} {mib:7.1f} MiB {files:3} files {objects:8} objects {seconds:5.0f} s")
    return [max(values) - values[0] for values in zip(*seen)]


def new_program(model, backend):
    def loss(ids):
        return F.cross_entropy(model(ids).flatten(0, 1), ids.flatten())

    return ap.parallelize(loss, None, model, optimizer=torch.optim.AdamW(model.parameters()), backend=backend)


def collate(rows):
    return pad_sequence(rows, batch_first=True)


def changing_batches(program):
    """Global batches and a sharded loader's in turn. The last of each epoch leaves rank 1 with no rows."""
    dice = random.Random(0)
    rows = [torch.randint(VOCABULARY, (dice.choice(LENGTHS),)) for _ in range(41)]
    loader = program.shard_loader(DataLoader(rows, 4, shuffle=True, collate_fn=collate), pad=0, by_rows=True)
    shapes = list(itertools.product((1, 4), LENGTHS))
    yield from (torch.randint(VOCABULARY, shape) for shape in shapes)
    while True:
        for batch in loader:
            yield batch
            yield torch.randint(VOCABULARY, dice.choice(shapes))


def soak(steps, compiles):
    warnings.filterwarnings("ignore", "the program has compiled")
    torch.manual_seed(0)
    faults = []
    for backend in ("shm", "gloo"):
        program = new_program(GPT(VOCABULARY, 32, 1, max(LENGTHS)), backend)
        mib, files = watch(f"6 shapes, {backend}", program, changing_batches(program), 200, steps)
        if mib > MOST_MIB or files:
            faults.append(f"rank {ap.rank()} grew by {mib:.1f} MiB and {files} files in {steps} steps on {backend}")
    program = new_program(torch.nn.Embedding(VOCABULARY, VOCABULARY), "shm")
    batches = (torch.randint(VOCABULARY, (2 + index % 20, 2 + index // 20)) for index in itertools.count())
    mib, files = watch("a new shape each step", program, batches, 2 * MOST_SIGNATURES, compiles)
    if mib > MOST_MIB + compiles * MOST_KIB_A_COMPILE / 1024 or files:
        faults.append(f"rank {ap.rank()} grew by {mib:.1f} MiB and {files} files in {compiles} compiles")
    return faults


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000, help="on each backend")
    parser.add_argument("--compiles", type=int, default=300, help="after the compile cache is full")
    args = parser.parse_args()
    if min(args.steps, args.compiles) < REPORTS:
        parser.error(f"--steps and --compiles must be at least {REPORTS}")
    if faults := list(itertools.chain(*ap.launch(soak, 2, (args.steps, args.compiles)))):
        sys.exit("\n".join(faults))
    print("memory and open files stayed flat")
