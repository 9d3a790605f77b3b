"""Hugging Face's mixtures of experts with their balancing loss, which needs totals over the whole batch."""

import pytest
import torch
import transformers as hf

import autopar as ap
from tests.models.families import FLOAT32_INSIDE
from tests.support import assert_matches_one_device

CONFIG = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2}
CONFIG |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
CONFIG |= {"output_router_logits": True, "router_aux_loss_coef": 0.5, "experts_implementation": "batched_mm"}
MODELS = {
    "Mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**CONFIG, num_local_experts=4)),
    "Qwen3-MoE": lambda: hf.Qwen3MoeForCausalLM(
        hf.Qwen3MoeConfig(**CONFIG, num_experts=4, moe_intermediate_size=8, head_dim=8)
    ),
}


def loss(model, ids, mask):
    return model(input_ids=ids, attention_mask=mask, labels=ids).loss


@pytest.mark.parametrize(
    "name, padded, mesh, strategy",
    [
        ("Qwen3-MoE", True, ap.Mesh(pp=2), {}),
        pytest.param("Qwen3-MoE", False, ap.Mesh(pp=2, dp=2), {"zero": 3, "logit_block": 4}, marks=pytest.mark.long),
        pytest.param(
            "Mixtral", True, ap.Mesh(pp=2), {"schedule": "gpipe", "recompute": "*.layers.*"}, marks=pytest.mark.long
        ),
        pytest.param("Mixtral", False, ap.Mesh(pp=2, cp=2), {"schedule": "interleaved"}, marks=pytest.mark.long),
    ],
)
def test_it_trains_in_microbatches_as_on_one_device(name, padded, mesh, strategy):
    mask = (torch.arange(8) < torch.tensor([[8], [3], [5], [8], [2]])).long() if padded else None
    options = {"strategy": ap.Strategy(microbatches=2, **strategy), "tolerance": FLOAT32_INSIDE}
    batches = [(torch.randint(32, (5, 8)), mask)]
    program = assert_matches_one_device(MODELS[name]().double(), loss, batches, mesh, **options)
    assert "needs a total over the batch" in program.explain()
