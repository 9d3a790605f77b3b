import autopar as ap
from autopar.ir.graph import Update
from tests.passes.graphs import after, assert_prints, two_layers
from tests.support import Tensors, assert_matches_one_device, randn


def test_zero_steps_a_shard_and_gathers_it():
    assert_prints(
        after(
            "insert_reshards",
            lambda x, w: (x @ w).exp().sum(),
            ap.Mesh(dp=2),
            strategy=ap.Strategy(zero=1),
            update=Update(["w"], elementwise=["w"], needs_norm=True),
            trained=["w"],
            x="4, 3",
            w="3, 6",
        ),
        """
        mm = mm(x, w) : [4@dp, 6]
        exp = exp(mm) : [4@dp, 6]
        sum_1 = sum(exp) : [] sum@dp
        full = full([], 1, dtype=torch.float32, device=cpu) : []
        expand = expand(full, [4, 6]) : [4@dp, 6]
        mul = mul(expand, exp) : [4@dp, 6]
        t = t(x) : [3, 4@dp]
        mm_1 = mm(t, mul) : [3, 6] sum@dp
        reshard = all_reduce@dp(sum_1) : []
        mark = mark(reshard) : []
        reshard_1 = reduce_scatter@dp(mm_1) : [3, 6@dp]
        like = like(reshard_1, w) : [3, 6@dp]
        reshard_2 = slice@dp(w) : [3, 6@dp]
        mark_1 = mark(reshard_2) : [3, 6@dp]
        full_1 = full([], 0, dtype=torch.float32, device=cpu) : []
        sum_of_squares = sum_of_squares([like], torch.float32) : [] sum@dp
        reshard_3 = all_reduce@dp(sum_of_squares) : []
        add = add(full_1, reshard_3) : []
        update = update([w], [mark_1], [like], add)
        updated = updated(mark_1) : [3, 6@dp]
        reshard_4 = all_gather@dp(updated) : [3, 6]
        like_1 = like(reshard_4, w) : [3, 6]
        write = write(w, like_1)
        """,
    )


def test_an_optimizer_that_is_not_elementwise_steps_whole_tensors():
    assert_prints(
        after(
            "insert_reshards",
            lambda x, w: (x @ w).exp().sum(),
            ap.Mesh(tp=2),
            update=Update(["w"], elementwise=[], needs_norm=False),
            trained=["w"],
            x="4, 3",
            w="3, 6@tp",
        ),
        """
        mm = mm(x, w) : [4, 6@tp]
        exp = exp(mm) : [4, 6@tp]
        sum_1 = sum(exp) : [] sum@tp
        full = full([], 1, dtype=torch.float32, device=cpu) : []
        expand = expand(full, [4, 6]) : [4, 6@tp]
        mul = mul(expand, exp) : [4, 6@tp]
        t = t(x) : [3, 4]
        mm_1 = mm(t, mul) : [3, 6@tp]
        reshard = all_reduce@tp(sum_1) : []
        mark = mark(reshard) : []
        reshard_1 = all_gather@tp(mm_1) : [3, 6]
        like = like(reshard_1, w) : [3, 6]
        reshard_2 = all_gather@tp(w) : [3, 6]
        mark_1 = mark(reshard_2) : [3, 6]
        update = update([w], [mark_1], [like], None)
        updated = updated(mark_1) : [3, 6]
        reshard_3 = slice@tp(updated) : [3, 6@tp]
        like_1 = like(reshard_3, w) : [3, 6@tp]
        write = write(w, like_1)
        """,
    )


def test_a_clipped_update_matches_one_device():
    model = Tensors(up=randn(3, 5), down=randn(5, 2))
    assert_matches_one_device(
        model,
        lambda m, x: two_layers(x, m.up, m.down),
        [(randn(5, 3),)],
        ap.Mesh(dp=2),
        strategy=ap.Strategy(zero=1),
        clip_norm=0.1,
    )
