"""Trains a small GPT from a DataLoader. Stop it at any moment: started again, on any mesh, it goes on as if it had not.

autopar run -n 2 examples/resume.py --dp 2     # Ctrl-C after a while
autopar run -n 2 examples/resume.py --tp 2
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from gpt import GPT
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import autopar as ap

SPECS = {"*.attn.q.weight": ("tp", None), "*.mlp.up.weight": ("tp", None)}
PAD = {"tokens": 0, "labels": -100}
LONGEST, MULTIPLE = 64, 32


def main() -> None:
    args = parse_args()
    torch.manual_seed(0)
    model = GPT(vocabulary=256, width=64, layers=args.layers, context=LONGEST)
    model.norm = nn.Sequential(model.norm, nn.Dropout(0.1))
    lines = read_lines(args.text)[: args.lines]
    held_out = max(1, len(lines) // 10)

    def loss(tokens: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(model(tokens).flatten(0, 1), labels.flatten())

    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    mesh = ap.Mesh(dp=args.dp, tp=args.tp)
    program = ap.parallelize(loss, args.weights, model, mesh=mesh, specs=SPECS, optimizer=optimizer)
    # These are the loaders of a one-device script: the batch size is the global one.
    train_loader = DataLoader(lines[held_out:], args.batch, shuffle=True, collate_fn=collate)
    test_loader = DataLoader(lines[:held_out], args.batch, collate_fn=collate)
    train, test = (program.shard_loader(each, PAD, by_rows=True) for each in (train_loader, test_loader))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(train))

    first_epoch = step = 0
    if args.checkpoint.exists():
        extra = program.load(args.checkpoint)
        first_epoch, step = extra["epoch"], extra["step"]
        schedule.load_state_dict(extra["schedule"])
        train.load_state_dict(extra["loader"])
        say(f"resuming after step {step}, on {program.mesh}")

    def save(epoch: int) -> None:
        extra = {"epoch": epoch, "step": step, "schedule": schedule.state_dict(), "loader": train.state_dict()}
        program.save(args.checkpoint, extra)  # It is atomic, so a stop in the middle leaves the one before.

    for epoch in range(first_epoch, args.epochs):
        model.train()
        for batch in train:
            value = program.step(**batch)
            schedule.step()
            step += 1
            say(f"step {step:4}  loss {value:.6f}")
            if step % args.save_every == 0:
                save(epoch)
        model.eval()
        losses = [program.evaluate(**batch) for batch in test]
        say(f"epoch {epoch + 1}  held-out loss {sum(losses) / len(losses):.6f}")
        save(epoch + 1)


def collate(lines: list[Tensor]) -> dict[str, Tensor]:
    """Each length is compiled once, so rows are padded to a multiple."""
    batch = {"tokens": [line[:-1] for line in lines], "labels": [line[1:] for line in lines]}
    padded = {name: pad_sequence(rows, batch_first=True, padding_value=PAD[name]) for name, rows in batch.items()}
    return {name: F.pad(rows, (0, -rows.shape[1] % MULTIPLE), value=PAD[name]) for name, rows in padded.items()}


def read_lines(path: Path | None) -> list[Tensor]:
    text = "\n".join(topics.values()).encode() if path is None else path.read_bytes()
    lines = [line[: LONGEST + 1] for line in map(bytes.strip, text.splitlines()) if len(line) > 1]
    if len(lines) < 2:
        raise SystemExit(f"{path} needs two lines or more")
    return [torch.tensor(list(line)) for line in lines]


def say(text: str) -> None:
    if ap.rank() == 0:
        print(text, flush=True)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint"), help="resumed from, if it exists")
    parser.add_argument("--weights", type=Path, help="fine-tune these: another run's checkpoint, or a state dict")
    parser.add_argument("--text", type=Path, help="one sample to a line (default: Python's documentation)")
    parser.add_argument("--lines", type=int, default=2000, help="how many of them to use")
    parser.add_argument("--dp", type=int, default=-1, help="data-parallel ranks (default: what --tp leaves)")
    parser.add_argument("--tp", type=int, default=1, help="tensor-parallel ranks")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch", type=int, default=16, help="rows in the global batch")
    parser.add_argument("--save-every", type=int, default=20, metavar="STEPS")
    args = parser.parse_args()
    if min(args.layers, args.epochs, args.batch, args.save_every) < 1 or args.lines < 2:
        parser.error("--layers, --epochs, --batch and --save-every must be at least 1, and --lines at least 2")
    if args.text and not args.text.is_file():
        parser.error(f"--text {args.text} is not a file")
    return args


if __name__ == "__main__":
    main()
