"""Pooling, resampling and padding of images: each channel of each sample is treated alone."""

from __future__ import annotations

import torch

from autopar.rules.rule import Call, Rule, dims, notation, rule

aten = torch.ops.aten

_NAMES = {
    "max_pool{}d_with_indices": (2, 3),
    "avg_pool{}d": (2, 3),
    "adaptive_max_pool{}d": (2, 3),
    "_adaptive_avg_pool{}d": (2, 3),
    "reflection_pad{}d": (1, 2, 3),
    "replication_pad{}d": (1, 2, 3),
    "upsample_nearest{}d": (1, 2, 3),
    "_upsample_nearest_exact{}d": (1, 2, 3),
    "upsample_linear{}d": (1,),
    "upsample_bilinear{}d": (2,),
    "upsample_bicubic{}d": (2,),
    "upsample_trilinear{}d": (3,),
    "_upsample_bilinear{}d_aa": (2,),
    "_upsample_bicubic{}d_aa": (2,),
}
_SPATIAL_DIMS = {
    getattr(aten, name.format(count) + suffix).default: count
    for name, counts in _NAMES.items()
    for count in counts
    for suffix in ("", "_backward")
} | {
    aten.max_unpool2d.default: 2,
    aten.max_unpool3d.default: 3,
    aten.fractional_max_pool2d_backward.default: 2,
    aten.fractional_max_pool3d_backward.default: 3,
}


@rule(*_SPATIAL_DIMS)
def by_plane(call: Call) -> Rule:
    plane = ["...", *["_"] * _SPATIAL_DIMS[call.op]]
    text = notation([plane] * len(call.inputs), [plane] * len(call.outputs))
    return Rule(text, resize=(lambda local: {"input_size": local.shape}) if "input_size" in call.arguments else None)


@rule(aten.fractional_max_pool2d.default, aten.fractional_max_pool3d.default)
def fractional_pool(call: Call) -> Rule | None:
    """The kernel takes a few random numbers for each plane, and ignores those for further samples."""
    plane = ["...", *["_"] * call["random_samples"].shape[-1]]
    planes = call.shape[: 1 - len(plane)]
    if call["random_samples"].shape[:-1] not in (planes, (1, *planes)):
        return None
    return Rule(notation([plane, ["...", "_"]], [plane, plane]), contiguous=True)


@rule(aten.pixel_shuffle.default)
def pixel_shuffle(call: Call) -> Rule:
    return Rule("... (c _block) h w -> ... c (h _rows) (w _columns)", linear_in=(0,))


@rule(aten.pixel_unshuffle.default)
def pixel_unshuffle(call: Call) -> Rule:
    return Rule("... c (h _rows) (w _columns) -> ... (c _block) h w", linear_in=(0,))


@rule(aten.im2col.default)
def im2col(call: Call) -> Rule:
    return Rule("... c _ _ -> ... (c _window) _", linear_in=(0,))


@rule(aten.col2im.default)
def col2im(call: Call) -> Rule:
    return Rule("... (c _window) _ -> ... c _ _", linear_in=(0,))


def _sampled(call: Call) -> tuple[list[str], list[str], list[str]]:
    """The dims of the image, the grid and the samples."""
    points = dims(len(call.shape) - 2)
    return ["n", "c", *["_"] * len(points)], ["n", *points, "_"], ["n", "c", *points]


@rule(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def grid_sample(call: Call) -> Rule:
    image, grid, samples = _sampled(call)
    return Rule(notation([image, grid], [samples]))


@rule(aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d_backward.default)
def grid_sample_backward(call: Call) -> Rule:
    image, grid, samples = _sampled(call)
    return Rule(notation([samples, image, grid], [image, grid]))
