import autopar as ap
from tests.passes.graphs import after, assert_prints, two_layers
from tests.support import Tensors, assert_matches_one_device, randn


def test_gradients_and_the_loss_share_one_all_reduce():
    assert_prints(
        after(
            "overlap_collectives", two_layers, ap.Mesh(dp=2), trained=["up", "down"], x="4, 3", up="3, 5", down="5, 2"
        ),
        """
        mm = mm(x, up) : [4@dp, 5]
        relu = relu(mm) : [4@dp, 5]
        mm_1 = mm(relu, down) : [4@dp, 2]
        sum_1 = sum(mm_1) : [] sum@dp
        pack = pack(sum_1) : [] sum@dp
        full = full([], 1, dtype=torch.float32, device=cpu) : []
        expand = expand(full, [4, 2]) : [4@dp, 2]
        t = t(relu) : [5, 4@dp]
        mm_2 = mm(t, expand) : [5, 2] sum@dp
        pack_1 = pack(mm_2) : [5, 2] sum@dp
        t_1 = t(down) : [2, 5]
        mm_3 = mm(expand, t_1) : [4@dp, 5]
        threshold_backward = threshold_backward(mm_3, relu, 0) : [4@dp, 5]
        t_2 = t(x) : [3, 4@dp]
        mm_4 = mm(t_2, threshold_backward) : [3, 5] sum@dp
        pack_2 = pack(mm_4) : [3, 5] sum@dp
        bucket = all_reduce@dp([pack, pack_1, pack_2], [])
        wait = wait(bucket)
        unpack = unpack(wait, 0) : []
        mark = mark(unpack) : []
        clone = clone(mark) : []
        unpack_2 = unpack(wait, 2) : [3, 5]
        like = like(unpack_2, up) : [3, 5]
        unpack_1 = unpack(wait, 1) : [5, 2]
        like_1 = like(unpack_1, down) : [5, 2]
        """,
    )


def test_what_fills_a_bucket_goes_alone():
    assert_prints(
        after(
            "overlap_collectives",
            two_layers,
            ap.Mesh(dp=2),
            strategy=ap.Strategy(bucket_bytes=60),
            trained=["up", "down"],
            x="4, 3",
            up="3, 5",
            down="5, 2",
        ),
        """
        mm = mm(x, up) : [4@dp, 5]
        relu = relu(mm) : [4@dp, 5]
        mm_1 = mm(relu, down) : [4@dp, 2]
        sum_1 = sum(mm_1) : [] sum@dp
        pack = pack(sum_1) : [] sum@dp
        full = full([], 1, dtype=torch.float32, device=cpu) : []
        expand = expand(full, [4, 2]) : [4@dp, 2]
        t = t(relu) : [5, 4@dp]
        mm_2 = mm(t, expand) : [5, 2] sum@dp
        pack_1 = pack(mm_2) : [5, 2] sum@dp
        bucket = all_reduce@dp([pack, pack_1], [])
        t_1 = t(down) : [2, 5]
        mm_3 = mm(expand, t_1) : [4@dp, 5]
        threshold_backward = threshold_backward(mm_3, relu, 0) : [4@dp, 5]
        t_2 = t(x) : [3, 4@dp]
        mm_4 = mm(t_2, threshold_backward) : [3, 5] sum@dp
        pack_2 = pack(mm_4) : [3, 5] sum@dp
        bucket_1 = all_reduce@dp([pack_2], [])
        wait = wait(bucket)
        unpack = unpack(wait, 0) : []
        mark = mark(unpack) : []
        clone = clone(mark) : []
        wait_1 = wait(bucket_1)
        unpack_2 = unpack(wait_1, 0) : [3, 5]
        like = like(unpack_2, up) : [3, 5]
        unpack_1 = unpack(wait, 1) : [5, 2]
        like_1 = like(unpack_1, down) : [5, 2]
        """,
    )


def test_small_buckets_match_one_device():
    model = Tensors(up=randn(3, 5), down=randn(5, 2))
    assert_matches_one_device(
        model,
        lambda m, x: two_layers(x, m.up, m.down),
        [(randn(5, 3),)],
        ap.Mesh(dp=2),
        strategy=ap.Strategy(bucket_bytes=100),
    )
