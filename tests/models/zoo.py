"""Unmodified models of many families from small configs, each with a batch and at most three patterns."""

from collections.abc import Callable
from dataclasses import dataclass

import peft
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from transformers.integrations import moe

from tests.models.families import GPT2_SPECS, LLAMA_SPECS, VOCABULARY, gpt2, llama, text_batch, text_loss

ROWS, COLUMNS, CHANNELS = ("tp", None), (None, "tp"), ("tp", None, None, None)
SIZES = {"hidden_size": 32, "intermediate_size": 44, "num_attention_heads": 4, "vocab_size": VOCABULARY}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def _torch_has_kernel(x, weight, offs, usual=moe._can_use_grouped_mm):
    """Torch's `grouped_mm` has no float64, so there the one device that tests compare with runs transformers' loop."""
    return usual(x, weight, offs) and (x.dtype != torch.float64 or type(x) is not torch.Tensor)


moe._can_use_grouped_mm = _torch_has_kernel


@dataclass
class Family:
    make: Callable  # From a number of layers to the model.
    specs: dict
    per_layer: dict  # The collectives on tp that one more layer adds.
    batch: Callable = text_batch
    loss: Callable = text_loss


def causal(config, **options):
    def make(layers):
        settings = config(**SIZES | TOKENS | options, num_hidden_layers=layers)
        return hf.AutoModelForCausalLM.from_config(settings)

    return make


def images():
    return torch.randn(5, 3, 16, 16, dtype=torch.float64), torch.randint(2, (5,))


def image_loss(model, pixels, labels):
    return model(pixel_values=pixels, labels=labels).loss


def sequences():
    return torch.randn(5, 6, 16, dtype=torch.float64), torch.randn(5, 4, 16, dtype=torch.float64)


def bert(layers):
    config = hf.BertConfig(**SIZES, num_hidden_layers=layers, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    return hf.BertForMaskedLM(config)


def t5(layers):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 44, "num_heads": 4, "vocab_size": VOCABULARY}
    return hf.T5ForConditionalGeneration(
        hf.T5Config(**sizes, num_layers=layers, dropout_rate=0, decoder_start_token_id=0)
    )


def vit(layers):
    return hf.ViTForImageClassification(hf.ViTConfig(**SIZES, num_hidden_layers=layers, image_size=16, patch_size=8))


def resnet(layers):
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, layers], layer_type="basic")
    return hf.ResNetForImageClassification(config)


def convnext(layers):
    config = hf.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, layers], layer_scale_init_value=0.5)
    return hf.ConvNextForImageClassification(config)


def whisper(layers):
    sides = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in
             {"layers": layers, "attention_heads": 4, "ffn_dim": 44}.items()}  # fmt: skip
    sizes = {"d_model": 32, "num_mel_bins": 6, "max_source_positions": 5, "vocab_size": VOCABULARY}
    return hf.WhisperForConditionalGeneration(hf.WhisperConfig(**sides | sizes | TOKENS, decoder_start_token_id=1))


def transformer(layers):
    return nn.Transformer(16, 4, layers, layers, dim_feedforward=22, dropout=0, batch_first=True)


def transformer_loss(model, source, target):
    causal_mask = model.generate_square_subsequent_mask(target.shape[1], dtype=target.dtype)
    return F.mse_loss(model(source, target, tgt_mask=causal_mask, tgt_is_causal=True), target)


class Recurrent(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.lstm, self.head = nn.LSTM(16, 10, layers, batch_first=True), nn.Linear(10, 16)

    def forward(self, x):
        return self.head(self.lstm(x)[0])


class UNet(nn.Module):
    def __init__(self, layers):
        super().__init__()

        def block(inputs, outputs):
            first, second = nn.Conv2d(inputs, 8, 3, padding=1), nn.Conv2d(8, outputs, 3, padding=1)
            return nn.Sequential(first, nn.GroupNorm(4, 8), nn.SiLU(), second, nn.BatchNorm2d(outputs), nn.ReLU())

        self.down, self.middle = block(3, 6), nn.Sequential(*(block(6, 6) for _ in range(layers)))
        self.grow, self.up = nn.ConvTranspose2d(6, 6, 2, stride=2), block(12, 2)

    def forward(self, x):
        skip = self.down(x)
        grown = self.grow(self.middle(F.max_pool2d(skip, 2)))
        return F.interpolate(self.up(torch.cat([skip, grown], 1)), scale_factor=0.5, mode="bilinear")


def lora(layers):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(llama(num_hidden_layers=layers), config)


FOUR = {"all_reduce": 4}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
FC1 = {"*.q_proj.weight": ROWS, "*.fc1.weight": ROWS}

ZOO = {
    "GPT-2": Family(lambda layers: gpt2(n_layer=layers), GPT2_SPECS, FOUR),
    "Llama": Family(lambda layers: llama(num_hidden_layers=layers), LLAMA_SPECS, FOUR),
    "Qwen3": Family(causal(hf.Qwen3Config, **GROUPED), LLAMA_SPECS, FOUR),
    "Gemma 2": Family(causal(hf.Gemma2Config, **GROUPED, sliding_window=4), LLAMA_SPECS, FOUR),
    "Phi-3": Family(
        causal(hf.Phi3Config, num_key_value_heads=2), {"*.qkv_proj.weight": ROWS, "*.gate_up_proj.weight": ROWS}, FOUR
    ),
    "GPT-NeoX": Family(
        causal(hf.GPTNeoXConfig), {"*.query_key_value.weight": ROWS, "*.dense_h_to_4h.weight": ROWS}, FOUR
    ),
    "OPT": Family(causal(hf.OPTConfig, ffn_dim=44, word_embed_proj_dim=32, dropout=0.0), FC1, FOUR),
    "BERT": Family(bert, {"*.query.weight": ROWS, "*.intermediate.dense.weight": ROWS}, FOUR),
    "T5": Family(t5, {"*.q.weight": ROWS, "*.wi.weight": ROWS}, {"all_reduce": 10}),
    "ViT": Family(vit, FC1, FOUR, images, image_loss),
    "ResNet": Family(resnet, {"*.layer.0.convolution.weight": CHANNELS}, {"all_reduce": 2}, images, image_loss),
    "ConvNeXt": Family(convnext, {"*.pwconv1.weight": ROWS}, {"all_reduce": 2}, images, image_loss),
    "Whisper": Family(
        whisper,
        FC1,
        {"all_reduce": 10},
        lambda: (torch.randn(5, 6, 10, dtype=torch.float64), text_batch()[2]),
        lambda model, features, labels: model(input_features=features, labels=labels).loss,
    ),
    "Mixtral": Family(
        causal(hf.MixtralConfig, **GROUPED, num_local_experts=4),
        {"*.q_proj.weight": ROWS, "*.experts.gate_up_proj": (None, "tp", None)},
        FOUR,
    ),
    "nn.Transformer": Family(
        transformer,
        {"*.in_proj_weight": ROWS, "*.linear1.weight": ROWS},
        {"all_reduce": 10},
        sequences,
        transformer_loss,
    ),
    "LSTM": Family(
        Recurrent,
        {"lstm.weight_ih_l*": ROWS},
        {"all_gather": 6, "reduce_scatter": 6},
        sequences,
        lambda m, x, _: F.mse_loss(m(x), x),
    ),
    "U-Net": Family(
        UNet,
        {"*.0.weight": CHANNELS},
        {"all_reduce": 2},
        lambda: (images()[0], torch.randint(2, (5, 8, 8))),
        lambda model, x, labels: F.cross_entropy(model(x), labels),
    ),
    "LoRA": Family(lora, {"*.q_proj.base_layer.weight": ROWS, "*.up_proj.weight": ROWS}, FOUR),
}
