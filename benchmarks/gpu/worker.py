"""One process of the GPU benchmark. It prepares a row beside other processes, and times it when they are paused."""

import gc
import math
import statistics
import time
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from autopar.runtime.measuring import meter
from benchmarks.gpu import steps
from benchmarks.gpu.rows import Outcome, Row, Settings

CHECKED_STEPS, BLOCKS = 3, 5


def run_row(row: Row, settings: Settings, leader: Connection) -> None:
    device, outcome = torch.device(settings.device), Outcome()
    torch.backends.cudnn.benchmark = True
    trainers, first_call = list[steps.Trainer](), list[float]()

    def start() -> meter.Step:
        build = steps.prepared(row, settings)
        first_call.append(time.monotonic())
        trainers.append(build())
        outcome.losses.append(trainers[0].step().item())
        first_call.append(time.monotonic())
        return trainers[0].step

    with steps.surroundings(row):
        left_over = allocated(device)
        outcome.peak_bytes = meter.peak_bytes(start, device) - left_over
        step, predict = trainers.pop()
        outcome.losses += [step().item() for _ in range(CHECKED_STEPS)]
        if predict:
            predicted = predict()
            outcome.predicted_seconds, outcome.predicted_bytes = predicted.step_seconds, predicted.peak_bytes
        outcome.machine = describe(device, settings)
        gc.collect()
        leader.send(("ready", first_call))
        leader.recv()
        # The first block also waits for what the paused processes had launched.
        count = math.ceil(settings.seconds / BLOCKS / min(meter.step_seconds(step, 2, device) for _ in range(2)))
        outcome.step_seconds = statistics.median(meter.step_seconds(step, count, device) for _ in range(BLOCKS))
        if settings.profiles:
            write_profile(step, device, Path(settings.profiles, f"{row.workload}-{row.contender}.txt"))
        outcome.workspace_bytes = drop_workspaces(device)
        leader.send(("done", outcome))


def allocated(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0


def drop_workspaces(device: torch.device) -> int:
    """Returns their size. No CUDA graph may be replayed afterwards."""
    before = allocated(device)
    if device.type == "cuda":
        torch._C._cuda_clearCublasWorkspaces()
    return before - allocated(device)


def clean_up() -> None:
    """Gives a finished row's memory back to the GPU."""
    torch.compiler.reset()
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def describe(device: torch.device, settings: Settings) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "a CPU"
    return f"{name}, torch {torch.__version__}; predictions for {steps.cluster_of(settings).name}"


def write_profile(step: meter.Step, device: torch.device, path: Path) -> None:
    on_gpu = device.type == "cuda"
    with profile(activities=[ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_gpu else [])]) as recorded:
        meter.step_seconds(step, 1, device)
    order = "self_device_time_total" if on_gpu else "self_cpu_time_total"
    path.write_text(recorded.key_averages().table(sort_by=order, row_limit=60, max_name_column_width=100))
