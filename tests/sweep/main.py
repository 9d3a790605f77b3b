"""Runs the differentiable entries of PyTorch's `op_db` through autopar, and counts what comes of them.

python -m tests.sweep.main 'linalg.*' --verbose

For each entry, one sample runs with each dim of its inputs cut in turn, evenly and not, and four more with one seeded
cut each. An entry stays sharded if, for some cut of a dim of size 2 or more, a rank reads only a part of that tensor,
and there is no all-gather or fallback. A refusal is a specific `TraceError`; "tracing failed" counts as a crash.
"""

import argparse
import faulthandler
import fnmatch
import multiprocessing
import queue
import sys
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import torch

from tests.sweep.judge import GATHERED, NOT_RUN, SHARDED, VERDICTS, WRONG, Outcome, judge
from tests.sweep.samples import FORMS, Settings, entries

LEAST_SHARDED = 0.7
MOST_SECONDS = 600
"""For one entry. After that it counts as crashed."""


def _work(function, name, settings):
    torch.set_num_threads(1)
    faulthandler.enable()
    faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)
    try:
        return function(name, settings)
    finally:
        faulthandler.cancel_dump_traceback_later()


def _worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def outcomes(names, settings, jobs, function=judge):
    """Each worker has a pool of its own, so that its death is blamed on one entry."""
    idle = queue.SimpleQueue()
    for _ in range(jobs):
        idle.put(_worker())

    def run(name):
        worker = idle.get()
        try:
            return worker.submit(_work, function, name, settings).result()
        except BrokenProcessPool:
            worker = _worker()
            return Outcome(name, faults=["the process died"])
        finally:
            idle.put(worker)

    with ThreadPoolExecutor(jobs) as threads:
        yield from threads.map(run, names)
    for _ in range(jobs):
        idle.get().shutdown()


def _summary(found, seconds):
    counts, refusals = Counter(each.verdict for each in found), defaultdict(list)
    for each in found:
        for message in sorted(each.refusals):
            refusals[message].append(each.name)
    lines = ["Refusals, of some or all of an entry's samples:"] if refusals else []
    lines += [f"  {message}\n      {', '.join(names)}" for message, names in refusals.items()]
    lines += ["", f"{len(found)} entries, {sum(each.runs for each in found)} cuts compared, in {seconds:.0f} s"]
    lines += [f"{count:6}  samples {what}" for what, count in sum((each.samples for each in found), Counter()).items()]
    lines += [f"{counts[NOT_RUN]:6}  entries left out: {NOT_RUN}", ""]
    lines += [f"{counts[verdict]:6}  {verdict}" for verdict in VERDICTS]
    return "\n".join([*lines, "", f"{_share(found):.1%} of the entries that trace stay sharded on some dim"])


def _share(found):
    counts = Counter(each.verdict for each in found)
    return counts[SHARDED] / max(1, counts[SHARDED] + counts[GATHERED] + counts[WRONG])


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("entries", nargs="*", help="names or glob patterns (default: all)")
    parser.add_argument("--samples", type=int, default=Settings.samples, help="samples to run under every cut")
    parser.add_argument("--more", type=int, default=Settings.more, help="further ones, under one seeded cut each")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", choices=["complex128", "int64"], help="default: float64")
    parser.add_argument("--form", choices=FORMS, default="call")
    parser.add_argument("--jobs", type=int, default=1, help="worker processes")
    parser.add_argument("--verbose", action="store_true", help="show each entry's verdict, fallbacks and every fault")
    options = parser.parse_args(arguments)
    if unknown := [pattern for pattern in options.entries if not fnmatch.filter(entries(), pattern)]:
        parser.error(f"no entry matches {', '.join(unknown)}")
    names = [name for name in entries() if any(fnmatch.fnmatch(name, each) for each in options.entries or ["*"])]
    settings = Settings(options.seed, options.samples, options.more, options.dtype, options.form)
    started, found = time.monotonic(), []
    for each in outcomes(names, settings, options.jobs):
        found.append(each)
        if options.verbose or each.faults:
            ran_whole = f"  (ran whole: {', '.join(sorted(each.fallbacks))})" if each.fallbacks else ""
            faults = each.faults if options.verbose else each.faults[:1]
            print(f"{each.name}: {each.verdict}{ran_whole}", *faults, sep="\n", flush=True)
    print(_summary(found, time.monotonic() - started))
    return int(any(each.faults for each in found) or (not options.entries and _share(found) < LEAST_SHARDED))


if __name__ == "__main__":
    sys.exit(main())
