import autopar as ap
from tests.passes.graphs import after, assert_prints, two_layers
from tests.support import Tensors, assert_matches_one_device, randn


def test_a_sum_over_microbatches_becomes_a_total():
    assert_prints(
        after(
            "find_loops",
            lambda x, w: (x @ w).exp().sum(),
            ap.Mesh(dp=1),
            strategy=ap.Strategy(microbatches=2),
            trained=["w"],
            x="4, 3",
            w="3, 6",
        ),
        """
        reshard = slice@<microbatch>(x) : [4@<microbatch>, 3] in forward
        mm = mm(reshard, w) : [4@<microbatch>, 6] in forward
        exp = exp(mm) : [4@<microbatch>, 6] in forward
        sum_1 = sum(exp) : [] sum@<microbatch> in forward
        accumulate = accumulate(sum_1) : [] sum@<microbatch> in forward
        total = total(accumulate) : []
        full = full([], 1, dtype=torch.float32, device=cpu) : []
        expand = expand(full, [4, 6]) : [4@<microbatch>, 6] in backward
        mul = mul(expand, exp) : [4@<microbatch>, 6] in backward
        t = t(reshard) : [3, 4@<microbatch>] in backward
        mm_1 = mm(t, mul) : [3, 6] sum@<microbatch> in backward
        accumulate_1 = accumulate(mm_1) : [3, 6] sum@<microbatch> in backward
        total_1 = total(accumulate_1) : [3, 6]
        mark = mark(total) : []
        like = like(total_1, w) : [3, 6]
        """,
    )


def test_a_gradient_is_reduced_with_the_last_microbatch():
    assert_prints(
        after(
            "cut_pieces",
            lambda x, w: (x @ w).exp().sum(),
            ap.Mesh(dp=2),
            strategy=ap.Strategy(microbatches=2),
            trained=["w"],
            x="4, 3",
            w="3, 6",
        ),
        """
        full = full([], 1, dtype=torch.float32, device=cpu) : []
        reshard = slice@<microbatch>(x) : [4@dp@<microbatch>, 3] in forward
        mm = mm(reshard, w) : [4@dp@<microbatch>, 6] in forward
        exp = exp(mm) : [4@dp@<microbatch>, 6] in forward
        sum_1 = sum(exp) : [] sum@dp sum@<microbatch> in forward
        accumulate = accumulate(sum_1) : [] sum@dp sum@<microbatch> in forward
        total = total(accumulate) : [] sum@dp in the last forward
        reshard_2 = all_reduce@dp(total) : [] in the last forward
        reshard_5 = slice@<microbatch>(x) : [4@dp@<microbatch>, 3] in backward
        expand = expand(full, [4, 6]) : [4@dp@<microbatch>, 6] in backward
        mul = mul(expand, exp) : [4@dp@<microbatch>, 6] in backward
        t = t(reshard_5) : [3, 4@dp@<microbatch>] in backward
        mm_1 = mm(t, mul) : [3, 6] sum@dp sum@<microbatch> in backward
        accumulate_1 = accumulate(mm_1) : [3, 6] sum@dp sum@<microbatch> in backward
        total_1 = total(accumulate_1) : [3, 6] sum@dp in the last backward
        reshard_4 = all_reduce@dp(total_1) : [3, 6] in the last backward
        mark = mark(reshard_2) : [] in after
        like = like(reshard_4, w) : [3, 6] in after
        """,
    )


def test_uneven_microbatches_match_one_device():
    model = Tensors(up=randn(3, 5), down=randn(5, 2))
    assert_matches_one_device(
        model,
        lambda m, x: two_layers(x, m.up, m.down),
        [(randn(5, 3),)],
        ap.Mesh(dp=2),
        strategy=ap.Strategy(microbatches=2),
    )
