"""Fine-tunes a pretrained GPT-2 or Llama model from transformers, unmodified, on a text.

autopar run -n 2 examples/finetune.py --dp 2 --output tuned
autopar run -n 2 examples/finetune.py --tp 2 --model HuggingFaceTB/SmolLM2-135M-Instruct --text notes.txt
autopar run -n 2 examples/finetune.py --tp 2 --check
"""

import argparse
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

import autopar as ap

SPECS = {
    "gpt2": {"*.attn.c_attn.weight": (None, "tp"), "*.mlp.c_fc.weight": (None, "tp")},
    "llama": {"*.q_proj.weight": ("tp", None), "*.up_proj.weight": ("tp", None)},
}
TOLERANCE = 1e-3

Batch = dict[str, Tensor]


def main() -> None:
    args = parse_args()
    logging.disable_progress_bar()
    torch.manual_seed(0)
    model, tokenizer = load_model(args.model), AutoTokenizer.from_pretrained(args.model)
    if args.tp > 1 and model.config.model_type not in SPECS:
        sys.exit(f"--tp needs patterns for {model.config.model_type} models: add them to SPECS")
    *batches, last = make_batches(tokenizer, args)

    def loss(batch: Batch) -> Tensor:
        return model(**batch, use_cache=False).loss

    program = ap.parallelize(
        loss,
        None,
        model,
        mesh=ap.Mesh(dp=args.dp, tp=args.tp),
        specs=SPECS.get(model.config.model_type),
        optimizer=torch.optim.AdamW(model.parameters(), lr=args.lr),
    )
    first = program.evaluate(last).item()  # from_pretrained leaves the model in eval mode.
    model.train(not args.check)  # A check keeps dropout off, as autopar's random draws are not those of eager.
    say(program.compile(batches[0]).explain() + "\n")

    losses = []
    for step, batch in enumerate(batches, 1):
        start = time.perf_counter()
        losses.append(program.step(batch).item())
        say(f"step {step:4}  loss {losses[-1]:.6f}  {time.perf_counter() - start:5.1f} s")
    model.eval()
    final = program.evaluate(last).item()
    say(f"loss on one more batch: {first:.6f} before training, {final:.6f} after")

    program.gather(rank=0)
    if ap.rank() != 0:
        return
    if args.output:
        model.save_pretrained(args.output)
        tokenizer.save_pretrained(args.output)
        say(f"saved to {args.output}")
    if args.check:
        check(args, batches, losses, last, final)


def load_model(name: str | Path) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def make_batches(tokenizer: Any, args: argparse.Namespace) -> Iterator[Batch]:
    """Random paragraphs, one to a row: a batch for each step, and one more. The same on every rank."""
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    for _ in range(args.steps + 1):
        rows = [args.text[index] for index in torch.randint(len(args.text), (args.batch,))]
        # Every batch is padded to one length, so the step is compiled once.
        batch = tokenizer(rows, max_length=args.length, truncation=True, padding="max_length", padding_side="right")
        tokens, mask = torch.tensor(batch["input_ids"]), torch.tensor(batch["attention_mask"])
        yield {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}


def check(args: argparse.Namespace, batches: list[Batch], losses: list[float], last: Batch, final: float) -> None:
    """Repeat the training in plain PyTorch, load what was saved in plain transformers, and compare the losses."""
    model = load_model(args.model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    differences = []

    def compare(label: str, actual: float, expected: Tensor) -> None:
        differences.append(abs(actual - expected.item()))
        say(f"{label:12}{actual:12.6f}{expected.item():12.6f}{differences[-1]:12.1e}")

    say(f"\n{'':12}{'autopar':>12}{'one device':>12}{'difference':>12}")
    for step, (batch, actual) in enumerate(zip(batches, losses), 1):
        expected = model(**batch).loss
        expected.backward()
        optimizer.step()
        optimizer.zero_grad()
        compare(f"step {step}", actual, expected)
    with torch.no_grad():
        compare("afterwards", final, model(**last).loss)
        if args.output:
            compare("saved model", final, load_model(args.output)(**last).loss)
    if not all(difference <= TOLERANCE for difference in differences):
        sys.exit(f"the losses differ by more than {TOLERANCE}")
    say(f"the losses agree within {max(differences):.1e}")


def paragraphs(path: str | None) -> list[str]:
    try:
        text = "\n\n".join(topics.values()) if path is None else Path(path).read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    # Shorter ones are headings, or leave no token to predict.
    found = [" ".join(words) for part in re.split(r"\n\s*\n", text) if len(words := part.split()) >= 5]
    if not found:
        raise argparse.ArgumentTypeError(f"{path} has no paragraph of five words or more")
    return found


def say(text: str) -> None:
    if ap.rank() == 0:
        print(text, flush=True)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument(
        "--text",
        type=paragraphs,
        default=paragraphs(None),
        metavar="FILE",
        help="paragraphs with blank lines between them (default: Python's documentation)",
    )
    parser.add_argument("--dp", type=int, default=-1, help="data-parallel ranks (default: what --tp leaves)")
    parser.add_argument("--tp", type=int, default=1, help="tensor-parallel ranks")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=4, help="rows in the global batch")
    parser.add_argument("--length", type=int, default=64, help="tokens in a row; longer paragraphs are cut")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="where to save the model and its tokenizer")
    parser.add_argument("--check", action="store_true", help="turn dropout off, and compare with one device")
    args = parser.parse_args()
    if args.steps < 1 or args.batch < 1 or args.length < 2:
        parser.error("--steps and --batch must be at least 1, and --length at least 2")
    if args.output and args.output.is_file():
        parser.error(f"--output {args.output} is a file, not a folder")
    return args


if __name__ == "__main__":
    main()
