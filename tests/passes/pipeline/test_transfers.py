import autopar as ap
from tests.passes.graphs import after, assert_prints, two_layers
from tests.support import Tensors, assert_matches_one_device, randn


def test_activations_go_forward_and_gradients_back():
    assert_prints(
        after(
            "insert_transfers",
            two_layers,
            ap.Mesh(pp=2),
            strategy=ap.Strategy(microbatches=2),
            trained=["up", "down"],
            x="4, 3",
            up="3, 5",
            down="5, 2",
        ),
        """
        full = full([], 1, dtype=torch.float32, device=cpu) : [] on stage 1
        reshard = slice@<microbatch>(x) : [4@<microbatch>, 3] on stage 0 in forward
        mm = mm(reshard, up) : [4@<microbatch>, 5] on stage 0 in forward
        transfer = transfer(mm) : [4@<microbatch>, 5] on stage 1 in forward
        relu = relu(transfer) : [4@<microbatch>, 5] on stage 1 in forward
        mm_1 = mm(relu, down) : [4@<microbatch>, 2] on stage 1 in forward
        sum_1 = sum(mm_1) : [] sum@<microbatch> on stage 1 in forward
        accumulate = accumulate(sum_1) : [] sum@<microbatch> on stage 1 in forward
        total = total(accumulate) : [] on stage 1 in the last forward
        expand = expand(full, [4, 2]) : [4@<microbatch>, 2] on stage 1 in backward
        t = t(relu) : [5, 4@<microbatch>] on stage 1 in backward
        mm_2 = mm(t, expand) : [5, 2] sum@<microbatch> on stage 1 in backward
        accumulate_2 = accumulate(mm_2) : [5, 2] sum@<microbatch> on stage 1 in backward
        total_2 = total(accumulate_2) : [5, 2] on stage 1 in the last backward
        t_1 = t(down) : [2, 5] on stage 1 in backward
        mm_3 = mm(expand, t_1) : [4@<microbatch>, 5] on stage 1 in backward
        threshold_backward = threshold_backward(mm_3, relu, 0) : [4@<microbatch>, 5] on stage 1 in backward
        reshard_4 = slice@<microbatch>(x) : [4@<microbatch>, 3] on stage 0 in backward
        t_2 = t(reshard_4) : [3, 4@<microbatch>] on stage 0 in backward
        transfer_1 = transfer(threshold_backward) : [4@<microbatch>, 5] on stage 0 in backward
        mm_4 = mm(t_2, transfer_1) : [3, 5] sum@<microbatch> on stage 0 in backward
        accumulate_1 = accumulate(mm_4) : [3, 5] sum@<microbatch> on stage 0 in backward
        total_1 = total(accumulate_1) : [3, 5] on stage 0 in the last backward
        send = broadcast@pp(total) : [] in after
        like = like(total_1, up) : [3, 5] on stage 0 in after
        like_1 = like(total_2, down) : [5, 2] on stage 1 in after
        """,
    )


def test_one_microbatch_goes_by_sends():
    model = Tensors(up=randn(3, 5), down=randn(5, 2))
    assert_matches_one_device(
        model,
        lambda m, x: two_layers(x, m.up, m.down),
        [(randn(5, 3),)],
        ap.Mesh(pp=2),
    )
