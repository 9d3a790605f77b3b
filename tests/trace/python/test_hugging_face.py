"""Guards on unmodified Hugging Face models."""

import pytest
import torch

from autopar.trace.python import Watcher

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}


def text(n):
    ids = torch.ones(n, 4 + n, dtype=torch.long)
    return {"input_ids": ids, "labels": ids}


def images(n):
    return {"pixel_values": torch.zeros(n, 3, 8, 8), "labels": torch.zeros(n, dtype=torch.long)}


def speech(n):
    return {"input_features": torch.zeros(n, 4, 8), "labels": torch.ones(n, 3, dtype=torch.long)}


def gpt2():
    config = transformers.GPT2Config(vocab_size=32, n_embd=16, n_layer=2, n_head=2)
    return transformers.GPT2LMHeadModel(config), text


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **SIZES)), text


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=32, **SIZES)), text


def t5():
    config = transformers.T5Config(vocab_size=32, d_model=16, d_ff=16, num_layers=1, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config), text


def vit():
    config = transformers.ViTConfig(image_size=8, patch_size=4, problem_type="single_label_classification", **SIZES)
    return transformers.ViTForImageClassification(config), images


def whisper():
    sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    config = transformers.WhisperConfig(
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sides.items()},
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0),
        vocab_size=32,
        d_model=16,
        num_mel_bins=4,
        max_source_positions=4,
    )
    return transformers.WhisperForConditionalGeneration(config), speech


def lora():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(llama()[0], config), text


def traced(model, batch):
    def loss(batch):
        return model(**batch).loss

    with Watcher(loss) as watcher:
        loss(batch).backward()
    assert watcher.modules == [("model", model)]
    return watcher.guards()


@pytest.mark.parametrize("build", [gpt2, llama, bert, t5, vit, whisper, lora])
def test_guards_hold_until_a_setting_changes(build):
    model, batch = build()
    model.train()
    guards = traced(model, batch(2))
    assert guards.changed() is None
    assert traced(model, batch(3)).changed() is None
    model.global_step = 1
    assert guards.changed() is None

    model.eval()
    assert "training changed from True to False" in guards.changed()
    model.train()
    assert guards.changed() is None

    config = model.encoder.config if build is t5 else model.config  # T5's halves have copies.
    config._attn_implementation = "eager" if config._attn_implementation == "sdpa" else "sdpa"
    assert "config._attn_implementation" in guards.changed()


def test_dropout_probability():
    model, batch = gpt2()
    guards = traced(model, batch(2))
    model.transformer.h[1].mlp.dropout.p = 0.5
    assert guards.changed() == "model.transformer.h.1.mlp.dropout.p changed from 0.1 to 0.5"


def test_config_value_that_a_decorator_reads_by_computed_name():
    model, batch = llama()
    model.config.note = 0
    guards = traced(model, batch(2))
    model.config.note = 1
    assert guards.changed() is None
    model.config.use_cache = False
    assert guards.changed() == "model.config.use_cache changed from True to False"


def test_adapter_switched_off_or_scaled():
    model, batch = lora()
    guards = traced(model, batch(2))
    with model.disable_adapter():
        assert guards.changed() is not None
    assert guards.changed() is None
    model.base_model.model.model.layers[0].self_attn.q_proj.scaling["default"] = 9.0
    assert "scaling.default changed" in guards.changed()
