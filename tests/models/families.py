"""Unmodified Hugging Face language models from small configs, and batches for them."""

import torch
import transformers as hf

GPT2_SPECS = {"*.attn.c_attn.weight": (None, "tp"), "*.mlp.c_fc.weight": (None, "tp")}
LLAMA_SPECS = {"*.q_proj.weight": ("tp", None), "*.up_proj.weight": ("tp", None)}
VOCABULARY, LAYERS = 53, 2

# These models compute their loss, and Llama its norms, in float32 whatever their dtype.
FLOAT32_INSIDE = {"rtol": 1e-4, "atol": 1e-6}


def gpt2(heads=4, dropout=0.0, **options):
    rates = {"resid_pdrop": dropout, "embd_pdrop": dropout, "attn_pdrop": dropout}
    sizes = {"n_layer": LAYERS, "n_embd": 8 * heads, "n_head": heads, "vocab_size": VOCABULARY, "n_positions": 16}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes | rates | options, bos_token_id=0, eos_token_id=0)).double()


def llama(heads=4, kv_heads=2, **options):
    sizes = {"num_hidden_layers": LAYERS, "hidden_size": 8 * heads, "intermediate_size": 44, "vocab_size": VOCABULARY}
    config = hf.LlamaConfig(**sizes | options, num_attention_heads=heads, num_key_value_heads=kv_heads)
    return hf.LlamaForCausalLM(config).double()


def text_batch(rows=5, length=7):
    """Ids, an attention mask and labels, with rows padded to different lengths."""
    ids = torch.randint(3, VOCABULARY, (rows, length))
    mask = (torch.arange(length) < torch.randint(2, length + 1, (rows, 1))).long()
    return ids, mask, ids.masked_fill(mask == 0, -100)


def text_loss(model, ids, mask, labels):
    return model(input_ids=ids, attention_mask=mask, labels=labels).loss
