"""Trains a small, unmodified Qwen3-MoE. One spec gives each rank some of the experts, and the tokens travel to them.

autopar run -n 2 examples/experts.py
python examples/experts.py     # one process, with the same losses
"""

import argparse
from pydoc_data.topics import topics

import torch
from torch import Tensor
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import autopar as ap

SPECS = {"*.experts.gate_up_proj": ("dp", None, None)}
ROWS, LENGTH = 8, 64


def main() -> None:
    args = parse_args()
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "num_hidden_layers": args.layers, "num_attention_heads": 4, "num_key_value_heads": 2}
    experts = {"num_experts": args.experts, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    model = Qwen3MoeForCausalLM(Qwen3MoeConfig(vocab_size=256, use_cache=False, **sizes, **experts))
    text = torch.tensor(list("".join(topics.values()).encode()))

    def loss(tokens: Tensor) -> Tensor:
        # This adds the loss that balances the experts, which sees the whole batch.
        return model(input_ids=tokens, labels=tokens, output_router_logits=True).loss

    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    program = ap.parallelize(loss, None, model, mesh=ap.Mesh(dp=-1), specs=SPECS, optimizer=optimizer)
    starts = torch.randint(len(text) - LENGTH, (args.steps, ROWS, 1))
    for step, tokens in enumerate(text[starts + torch.arange(LENGTH)], 1):
        value = program.step(tokens)
        if ap.rank() == 0:
            print(f"step {step:4}  loss {value:.4f}")
    if ap.rank() == 0:
        held = [program.local_shape("model.layers.0.mlp.experts.down_proj", rank)[0] for rank in range(ap.world_size())]
        print(f"experts on each rank: {held}")


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--experts", type=int, default=8, help="at least 2; they need not divide among the ranks")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=50)
    args = parser.parse_args()
    if args.experts < 2 or min(args.layers, args.steps) < 1:
        parser.error("it takes at least 2 experts, 1 layer and 1 step")
    return args


if __name__ == "__main__":
    main()
