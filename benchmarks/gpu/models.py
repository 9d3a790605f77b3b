"""The models and batches of the GPU benchmark. All are transformers' own, with new weights."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from benchmarks.gpu.rows import RANKS

UNMASKED = "sdpa_without_mask"
"""transformers builds no mask for an attention that it does not know, and this one then asks for the causal kernel.

Its stock "sdpa" builds a dense mask whenever it is traced, which would keep torch.compile from the fastest kernel.
"""
transformers.AttentionInterface.register(UNMASKED, sdpa_attention_forward)


class LlamaSize(NamedTuple):
    width: int
    layers: int
    heads: int
    kv_heads: int
    mlp: int
    vocabulary: int
    rows: int
    """For each data rank."""
    length: int


LLAMAS = {
    "llama": LlamaSize(2048, 4, 16, 8, 5632, 32000, 2, 4096),
    "small": LlamaSize(256, 4, 4, 2, 704, 4096, 4, 128),
    "zero3": LlamaSize(4096, 4, 32, 8, 14336, 32000, 1, 4096),
    "tp": LlamaSize(4096, 4, 32, 8, 14336, 32000, 2, 4096),
    "window": LlamaSize(1024, 2, 8, 2, 2816, 4096, 2, 8192),
    "logits": LlamaSize(1024, 1, 8, 2, 2816, 128256, 1, 8192),
    "cp": LlamaSize(4096, 2, 32, 8, 14336, 32000, 1, 8192 * RANKS),
    "experts": LlamaSize(2048, 2, 32, 4, 768, 8192, 1, 4096),
    "ep": LlamaSize(2048, 2, 32, 4, 768, 8192, 1, 4096),
}
PADDING = 0
"""The token with which the rows of `window` begin, all but the first."""
TINY_LLAMA = LlamaSize(64, 1, RANKS, RANKS, 64, 64, 2, 16)


class Task(nn.Module):
    """A model with its loss, so that a compiler sees both."""

    def __init__(self, model: Any, **keywords: Any) -> None:
        super().__init__()
        self.model, self.keywords = model.train(), keywords

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return loss_of(self.model(x, **self.keywords).logits, y)


class PaddedTask(Task):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return loss_of(self.model(x, attention_mask=x != PADDING, **self.keywords).logits, y)


def loss_of(logits: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2).float(), y.flatten())


def new_task(workload: str, tiny: bool, device: str, attention: str) -> Task:
    torch.manual_seed(0)
    with torch.device(device):
        if workload == "resnet":
            sizes = {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]} if tiny else {}
            model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000, **sizes))
            return Task(model.to(memory_format=torch.channels_last))
        if workload == "gpt2":
            sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "vocab_size": 64} if tiny else {"vocab_size": 50304}
            config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, attn_implementation=attention)
            return Task(transformers.GPT2LMHeadModel(config), use_cache=False)
        size = TINY_LLAMA if tiny else LLAMAS[workload]
        sizes = {
            "hidden_size": size.width,
            "num_hidden_layers": size.layers,
            "num_attention_heads": size.heads,
            "num_key_value_heads": size.kv_heads,
            "intermediate_size": size.mlp,
            "vocab_size": size.vocabulary,
            "max_position_embeddings": size.length,
        }
        if workload == "window":  # Everybody needs this mask.
            windowed = transformers.MistralConfig(**sizes, sliding_window=size.length // 8, attn_implementation="sdpa")
            return PaddedTask(transformers.MistralForCausalLM(windowed), use_cache=False)
        if workload in ("experts", "ep"):
            return Task(qwen3_moe(sizes, tiny, attention), use_cache=False)
        llama = transformers.LlamaConfig(**sizes, attn_implementation=attention)
        return Task(transformers.LlamaForCausalLM(llama), use_cache=False)


def qwen3_moe(sizes: dict[str, int], tiny: bool, attention: str) -> Any:
    """Autocast does not cover the grouped product, which is one kernel only for weights in bf16."""
    if int(transformers.__version__.partition(".")[0]) < 5:
        raise RuntimeError(f"transformers {transformers.__version__} has no grouped experts; they came with version 5")
    config = transformers.Qwen3MoeConfig(
        **sizes,
        head_dim=8 if tiny else 128,
        moe_intermediate_size=sizes["intermediate_size"],
        num_experts=2 * RANKS if tiny else 128,
        num_experts_per_tok=8,
        norm_topk_prob=True,
        attn_implementation=attention,
        experts_implementation="grouped_mm",
    )
    model = transformers.Qwen3MoeForCausalLM(config)
    nn.init.normal_(model.get_input_embeddings().weight)  # Or else nearly all tokens pick the same few experts.
    for layer in model.model.layers:
        layer.mlp.experts.bfloat16()
    return model


def new_batch(workload: str, tiny: bool, device: str, data_ranks: int = 1) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(1)
    if workload == "resnet":
        images = torch.randn((4, 3, 16, 16) if tiny else (128, 3, 224, 224), generator=generator)
        labels = torch.randint(1000, images.shape[:1], generator=generator)
        return images.to(device, memory_format=torch.channels_last), labels.to(device)
    gpt2 = 4, 1024, 50257
    size = TINY_LLAMA if tiny else LLAMAS.get(workload)
    rows, length, vocabulary = (size.rows, size.length, size.vocabulary) if size else gpt2
    tokens = torch.randint(vocabulary, (rows * data_ranks, length + 1), generator=generator).to(device)
    if workload == "window":
        tokens.clamp_(min=PADDING + 1)[1:, : length // 4] = PADDING
    return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
