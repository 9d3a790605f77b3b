import pytest

from tests.rules.harness import assert_promises_hold

SAMPLES = [
    "F.max_pool1d(x(2, 3, 4), 2), F.avg_pool1d(x(3, 4), 2)",
    "F.pixel_shuffle(x(2, 8, 2, 3), 2)",
    "F.unfold(x(2, 3, 3, 3), 2), F.fold(x(8, 4), 3, 2)",
    "F.grid_sample(x(2, 3, 3, 3), x(2, 2, 1, 2), align_corners=True)",
    "F.grid_sample(x(1, 2, 2, 2, 2), x(1, 1, 2, 1, 3), align_corners=False)",
    "F.interpolate(x(2, 3, 4, 4), 3, mode='bilinear', antialias=True)",
    "F.interpolate(x(2, 3, 4, 4), 3, mode='bicubic', antialias=True)",
    "F.interpolate(x(2, 3, 4, 4), 5, mode='bicubic')",
    "F.fractional_max_pool2d(x(2, 3, 5, 5), 2, 3, _random_samples=const(2, 3, 2).sigmoid())",
    "F.fractional_max_pool3d(x(2, 4, 4, 4), 2, 2, _random_samples=const(1, 2, 3).sigmoid())",
]
for count, linear in enumerate(("linear", "bilinear", "trilinear"), start=1):
    image = f"x(2, 3{', 4' * count})"
    SAMPLES += [f"F.interpolate({image}, scale_factor=1.5, mode='{m}')" for m in ("nearest", "nearest-exact", linear)]
    SAMPLES += [f"F.pad({image}, {(1, 2) * count}, '{mode}')" for mode in ("reflect", "replicate")]
    if count > 1:
        pools = ("max", "avg", "adaptive_max", "adaptive_avg")
        SAMPLES += [f"F.{pool}_pool{count}d({image}, 3)" for pool in pools]
        SAMPLES += [f"F.max_unpool{count}d(*F.max_pool{count}d({image}, 2, return_indices=True), 2)"]


@pytest.mark.parametrize("sample", SAMPLES)
def test_promises_hold(sample):
    assert_promises_hold(sample)
