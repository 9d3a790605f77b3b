"""TRL's SFTTrainer on 2 ranks, with rows of many lengths: its own DDP and FSDP2, beside autopar. Compiles are included.

All weights train, in fp32 with torch's own products and fused AdamW, without checkpointing; all else is the trainer's
default. Each rank takes one row of random tokens in each step. Lengths are log-uniform from 20 to 128, as most chats
are short. Each run has processes of its own. The trainer's FSDP needs a GPU, so here `fully_shard` wraps each layer and
then the model, as it would. autopar traces TRL's fused head as plain ops, which keep the logits of so short a row
instead of recomputing them.
"""

import argparse
import itertools
import random
import tempfile
import time
from typing import Any, NamedTuple

import autopar as ap
from benchmarks.tables import markdown

RANKS, SHORTEST = 2, 20
RUNS = {"ddp": "DDP", "dp": "autopar", "fsdp2": "FSDP2", "zero3": "autopar, ZeRO-3"}
TARGETS = [("dp", "ddp", "above 1"), ("zero3", "fsdp2", "at least 1.5")]
TOLERANCE, COMPARED_STEPS = 2e-3, 10
"""Training then amplifies rounding."""


class Trained(NamedTuple):
    seconds: float
    steps: list[float]
    losses: list[float]
    compiles: int


def rows(count: int, longest: int, vocabulary: int) -> Any:
    import datasets

    draws = random.Random(0)
    lengths = [round(SHORTEST * (longest / SHORTEST) ** draws.random()) for _ in range(count)]
    return datasets.Dataset.from_dict({"input_ids": [draws.choices(range(vocabulary), k=each) for each in lengths]})


def shard(trainer: Any) -> None:
    from torch.distributed.fsdp import fully_shard

    for layer in trainer.model.model.layers:
        fully_shard(layer)
    fully_shard(trainer.model)
    trainer.model._is_accelerate_prepared = True  # Or it would get DDP too.


def train(run: str, args: argparse.Namespace, folder: str) -> Trained:
    import datasets
    import torch
    import transformers
    import trl

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

    torch.backends.mkldnn.enabled = args.onednn or args.bf16  # torch's own products in bf16 use it on both sides.
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    settings = trl.SFTConfig(
        folder,
        use_cpu=True,
        max_steps=args.steps,
        per_device_train_batch_size=1,
        bf16=args.bf16,
        activation_checkpointing=args.checkpointing,
        optim="adamw_torch_fused",
        ddp_find_unused_parameters=False,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    data = rows(RANKS * args.steps, args.longest, model.config.vocab_size)
    trainer = trl.SFTTrainer(model, args=settings, train_dataset=data, callbacks=[Clock()])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.accelerator.wait_for_everyone()
    times = [time.perf_counter()]
    if is_ours := run in ("dp", "zero3"):
        ap.hf.parallelize(trainer, strategy=ap.Strategy(zero=3 if run == "zero3" else 0))
    elif run == "fsdp2":
        shard(trainer)
    trainer.train()
    trainer.accelerator.wait_for_everyone()
    torch.distributed.destroy_process_group()
    steps = [end - start for start, end in itertools.pairwise(times)]
    losses = [log["loss"] for log in trainer.state.log_history if "loss" in log]
    return Trained(sum(steps), steps, losses, ap.program_of(model).compiles if is_ours else 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="*", help=f"some of {', '.join(RUNS)}; by default all")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--longest", type=int, default=128, help="the most tokens in a row")
    parser.add_argument("--bf16", action="store_true", help="autocast, as TRL does by default")
    parser.add_argument("--checkpointing", action="store_true", help="recompute each layer, as TRL does by default")
    parser.add_argument("--onednn", action="store_true", help="let autopar choose oneDNN's products, as by default")
    args = parser.parse_args()
    if args.steps < 3 or args.longest < SHORTEST or not set(args.runs) <= set(RUNS):
        parser.error(f"--steps must be at least 3, --longest {SHORTEST}, and each run one of {', '.join(RUNS)}")
    found = {}
    lines = [["", f"{args.steps} steps, s", "the first two, s", "the others, s", "compiles", "last loss"]]
    for run in args.runs or RUNS:
        with tempfile.TemporaryDirectory() as folder:
            seconds, steps, losses, compiles = found[run] = ap.launch(train, RANKS, args=(run, args, folder))[0]
        times = (f"{each:.1f}" for each in (seconds, sum(steps[:2]), sum(steps[2:])))
        lines.append([RUNS[run], *times, str(compiles), f"{losses[-1]:.4f}"])
    print(markdown(lines), end="\n\n")
    for ours, theirs, target in (each for each in TARGETS if {*each[:2]} <= found.keys()):
        print(
            f"{RUNS[ours]} beside {RUNS[theirs]}: {found[theirs].seconds / found[ours].seconds:.2f} (target: {target})"
        )
    tolerance = TOLERANCE * (50 if args.bf16 else 1)
    if any(
        max(step) - min(step) > tolerance for step in zip(*(each.losses[:COMPARED_STEPS] for each in found.values()))
    ):
        raise SystemExit(f"the first losses differ by more than {tolerance}")


if __name__ == "__main__":
    main()
