"""Step time, peak memory and first-call time on one GPU, beside eager PyTorch, torch.compile, FSDP2 and DTensor.

    make bench-gpu ARGS="--workloads llama small --rows compile inductor --cached --profiles profiles"

It downloads nothing, and takes tiny sizes on a CPU. `rows.py` has the workloads and rows, and `report.py` the targets.

- Every row trains in bf16, with float32 weights and fused AdamW. The peers' attention gets no mask, and so the causal
  kernel; autopar gets transformers' stock attention, which builds one when it is traced.
- `zero3` and `tp` are one rank of 8: FSDP2 and DTensor on torch's fake process group, and autopar as `explain
  --measure` runs it. In torch 2.11 that group skips the copy of a reduce-scatter, which autopar's rank makes. The peers
  then compute on garbage, which may also be faster.
- `window` gives every row the same mask. `cp` is one rank of 8 too, with no peer: it counts only for `estimate()`.
- `experts` and `ep` keep the experts' weights in bf16 in every row. `ep` is one rank of 8 with no peer either. It gets
  as many tokens as it sends.
- torch.compile has static shapes and no graph break. `max-autotune` would take too long to compile.
- Rows compile side by side, and all others are paused while one is timed. The time is the median of 5 blocks of steps,
  with no wait for the GPU inside a block.
- The first call includes tracing and compiling from an empty cache, but not those pauses. Neighbours slow it down, and
  may disturb the tuning of kernels; --jobs 1 has none.
- The peak is the most that torch's allocator has handed out in steps 2 to 4, which include a graph's capture.
- A row fails if it raises, crashes, passes --minutes, or strays from eager PyTorch's losses by a twentieth of the
  first. The exit status is then 1. One that runs out of memory is tried again alone.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

from benchmarks.gpu.pool import Pool
from benchmarks.gpu.report import check_losses, report
from benchmarks.gpu.rows import CONTENDERS, WORKLOADS, Row, Settings


def new_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--rows", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    add("--device", choices=("cuda", "cpu"), help="by default the GPU, if there is one; a CPU runs tiny sizes")
    add("--tiny", action="store_true", help="tiny sizes on a GPU too, to see that every row runs")
    add("--minutes", type=float, default=11, help="after which the rows that are left have failed")
    add("--seconds", type=float, help="about how long a row is timed (default: 1)")
    add("--jobs", type=int, help="how many processes compile at once (default: one for every 2 cores)")
    add("--cached", action="store_true", help="use Inductor's usual cache, so that a second run compiles less")
    add("--backend", default="inductor", help="of torch.compile; aot_eager only traces")
    add("--cluster", metavar="FILE", help="what `autopar calibrate` wrote, to predict for instead of a preset")
    add("--recompute", help="Strategy's, in autopar's rows")
    add("--profiles", type=Path, metavar="FOLDER", help="where to write each row's slowest kernels")
    add("--json", type=Path, metavar="FILE", help="where to write the results")
    return parser


def free_gibibytes() -> float:
    """Of the GPU, or 0 if there is none. Asking takes a CUDA context, so another process does."""
    code = "import torch; print(torch.cuda.mem_get_info()[0] / 2**30 if torch.cuda.is_available() else 0)"
    asked = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True, check=True)
    return float(asked.stdout.split()[-1])


def main() -> None:
    parser, started = new_parser(), time.monotonic()
    args = parser.parse_args()
    if not all(value is None or 0 < value < math.inf for value in (args.minutes, args.seconds, args.jobs)):
        parser.error("--minutes, --seconds and --jobs must be above 0")
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        parser.error(f"--json {args.json} is not a file in an existing folder")
    if args.cluster and not os.path.isfile(args.cluster):
        parser.error(f"--cluster {args.cluster} is not a file")
    free = 0 if args.device == "cpu" else free_gibibytes()
    if args.device == "cuda" and not free:
        parser.error("torch finds no GPU")
    device, tiny = "cuda" if free else "cpu", args.tiny or not free
    rows = [Row(workload, name) for workload in dict.fromkeys(args.workloads) for name in dict.fromkeys(args.rows)]
    if not (rows := [row for row in rows if row.can_run(device)]):
        parser.error("no row is left to run: CUDA graphs need a GPU, and FSDP2 and DTensor run without them")
    if args.profiles:
        args.profiles.mkdir(parents=True, exist_ok=True)
    seconds = args.seconds or (0.01 if tiny else 1)
    settings = Settings(device, tiny, seconds, args.backend, args.cluster, args.recompute, args.profiles)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    os.environ.setdefault("OMP_NUM_THREADS", "2" if free else "1")
    os.environ.setdefault("HF_HUB_OFFLINE", "1")
    os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")  # It tidies up after each finished process.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        caches = None if args.cached else Path(folder)
        pool = Pool(settings, args.jobs or max(1, cores // 2), math.inf if tiny else 0.95 * free, caches)
        outcomes = pool.run(rows, 60 * args.minutes)
    check_losses(outcomes)
    for outcome in outcomes.values():
        outcome.is_cold &= not args.cached
    print(f"\n{report(outcomes, tiny)}\n\nThis took {time.monotonic() - started:.0f} s.")
    if args.json:
        args.json.write_text(json.dumps({str(row): asdict(each) for row, each in outcomes.items()}, indent=1) + "\n")
    sys.exit(any(outcome.failure for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
