import torch

import autopar as ap
from tests.passes.graphs import after, assert_prints, two_layers
from tests.support import Tensors, assert_matches_one_device, randn


def test_each_stage_makes_its_own_constants():
    assert_prints(
        after(
            "make_local_copies",
            lambda x, up, down: (x * (ramp := torch.arange(3.0)) @ up @ down * ramp).sum(),
            ap.Mesh(pp=2),
            trained=["up", "down"],
            x="4, 3",
            up="3, 3",
            down="3, 3",
        ),
        """
        arange = arange(3.0, device=cpu) : [3] on stage 0
        arange_1 = arange(3.0, device=cpu) : [3] on stage 1
        mul = mul(x, arange) : [4, 3] on stage 0
        mm = mm(mul, up) : [4, 3] on stage 0
        mm_1 = mm(mm, down) : [4, 3] on stage 1
        mul_1 = mul(mm_1, arange_1) : [4, 3] on stage 1
        sum_1 = sum(mul_1) : [] on stage 1
        full = full([], 1, dtype=torch.float32, device=cpu) : [] on stage 1
        expand = expand(full, [4, 3]) : [4, 3] on stage 1
        mul_2 = mul(expand, arange_1) : [4, 3] on stage 1
        t = t(mm) : [3, 4] on stage 1
        mm_2 = mm(t, mul_2) : [3, 3] on stage 1
        t_1 = t(down) : [3, 3] on stage 1
        mm_3 = mm(mul_2, t_1) : [4, 3] on stage 1
        t_2 = t(mul) : [3, 4] on stage 0
        mm_4 = mm(t_2, mm_3) : [3, 3] on stage 0
        mark = mark(sum_1) : []
        like = like(mm_4, up) : [3, 3] on stage 0
        like_1 = like(mm_2, down) : [3, 3] on stage 1
        """,
    )


def test_each_piece_gathers_its_own_weight_and_takes_its_own_rows():
    assert_prints(
        after(
            "make_local_copies",
            lambda x, w: (x @ w).exp().sum(),
            ap.Mesh(dp=2),
            strategy=ap.Strategy(microbatches=2, zero=3),
            trained=["w"],
            x="4, 3",
            w="3, 6",
        ),
        """
        reshard = slice@<microbatch>(x) : [4@dp@<microbatch>, 3] in backward
        reshard_7 = slice@<microbatch>(x) : [4@dp@<microbatch>, 3] in forward
        reshard_6 = all_gather@dp(w) : [3, 6] in forward
        mm = mm(reshard_7, reshard_6) : [4@dp@<microbatch>, 6] in forward
        exp = exp(mm) : [4@dp@<microbatch>, 6] in forward
        sum_1 = sum(exp) : [] sum@dp sum@<microbatch> in forward
        accumulate = accumulate(sum_1) : [] sum@dp sum@<microbatch> in forward
        total = total(accumulate) : [] sum@dp
        full = full([], 1, dtype=torch.float32, device=cpu) : []
        expand = expand(full, [4, 6]) : [4@dp@<microbatch>, 6] in backward
        mul = mul(expand, exp) : [4@dp@<microbatch>, 6] in backward
        t = t(reshard) : [3, 4@dp@<microbatch>] in backward
        mm_1 = mm(t, mul) : [3, 6] sum@dp sum@<microbatch> in backward
        reshard_3 = all_reduce@dp(total) : []
        mark = mark(reshard_3) : []
        reshard_4 = reduce_scatter@dp(mm_1) : [3, 6@dp] sum@<microbatch> in backward
        accumulate_1 = accumulate(reshard_4) : [3, 6@dp] sum@<microbatch> in backward
        total_1 = total(accumulate_1) : [3, 6@dp]
        like = like(total_1, w) : [3, 6@dp]
        """,
    )


def test_a_pipeline_with_zero_matches_one_device():
    model = Tensors(up=randn(3, 5), down=randn(5, 2))
    assert_matches_one_device(
        model,
        lambda m, x: two_layers(x, m.up, m.down),
        [(randn(5, 3),)],
        ap.Mesh(dp=2, pp=2),
        strategy=ap.Strategy(microbatches=2, zero=3),
    )
