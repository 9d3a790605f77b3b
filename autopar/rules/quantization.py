"""Fake quantization, as in quantization-aware training. Each op also returns a mask, by which backward multiplies."""

from __future__ import annotations

import torch

from autopar.rules.rule import Call, Rule, dims, notation, rule

aten = torch.ops.aten


@rule(
    aten.fake_quantize_per_tensor_affine_cachemask.default,
    aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default,
)
def per_tensor(call: Call) -> Rule:
    """The second takes its scale, zero point and switch as tensors of one element."""
    names = dims(len(call.shape))
    settings = [["_"] * getattr(tensor, "ndim", 0) for tensor in call.inputs[1:]]
    return Rule(notation([names, *settings], [names, names]))


@rule(aten.fake_quantize_per_channel_affine_cachemask.default)
def per_channel(call: Call) -> Rule:
    names = dims(len(call.shape), {call.dim("axis"): "channel"})
    return Rule(notation([names, ["channel"], ["channel"]], [names, names]))
