import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar as ap
from autopar.ir.strategy import SCHEDULES
from autopar.runtime.state.sharded_state import sharded_state
from examples.gpt import GPT, next_token_loss
from tests.support import EXACT, Tensors, assert_matches_one_device, matmul_flops, parallelized, randn, sgd

PP2, PP3, TWO = ap.Mesh(pp=2), ap.Mesh(pp=3), ap.Strategy(microbatches=2)


def chain(layers=4):
    return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(layers))).double()


def squares(model, x):
    return model(x).square().mean()


def holders(program, name):
    return [rank for rank in range(program.mesh.size) if program.local_shape(name, rank) is not None]


def stages(program, layers=4):
    return [holders(program, f"{index}.0.weight") for index in range(layers)]


def sent(program, rank, phase="forward"):
    return [record.bytes for record in program.collectives(rank) if (record.kind, record.phase) == ("send", phase)]


def test_a_rank_holds_only_its_stages_weights_and_optimizer_state():
    model = chain()
    optimizer = torch.optim.AdamW(model.parameters())
    program = parallelized(model, squares, PP2, strategy=TWO, optimizer=optimizer)
    program.step(randn(4, 4))
    assert stages(program) == [[0], [0], [1], [1]]
    (copy,) = sharded_state(model[3][0].weight)._copies.values()
    shards = copy.shards
    assert [shard.numel() for shard in shards] == [0, 16]
    assert "layer_3_0_weight" not in program.graph(0).code + program.startup_graph(0).code
    assert program.optimizer_state_dict()["state"][6]["exp_avg"].shape == (4, 4)


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_a_costly_head_is_balanced(ranks):
    with torch.device("meta"):
        model, ids = GPT(2304, 64, 12, 16), torch.zeros(4, 16, dtype=torch.int64)
    program = parallelized(model, next_token_loss, ap.Mesh(pp=ranks), inputs=(ids, ids))
    flops = [matmul_flops(program, rank) for rank in range(ranks)]
    # The head costs as much as 3 of the 12 blocks.
    assert max(flops) / sum(flops) <= 1.05 * -(-15 // ranks) / 15


class Edges(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(ap.stage(nn.Linear(4, 4), index) for index in range(3))
        self.register_buffer("rates", torch.arange(4.0))

    def forward(self, x, lengths):
        mask = (torch.arange(x.shape[1]) < lengths[:, None]).unsqueeze(-1)
        rotary = (torch.arange(x.shape[1])[:, None] * self.rates).cos()
        skipped = x = self.layers[0](x) * rotary * mask
        x = self.layers[1](x) * rotary * mask
        return ((self.layers[2](x) + skipped) * rotary * mask).square().sum() / mask.sum()


@pytest.mark.parametrize("frozen", [False, True])
def test_a_mask_a_table_and_a_skip_connection_cross_stages(frozen):
    model, batch = Edges().double(), (randn(4, 5, 4), torch.tensor([5, 1, 3, 2]))
    model.layers[0].requires_grad_(not frozen)
    program = assert_matches_one_device(model, lambda m, *batch: m(*batch), [batch] * 2, PP3, strategy=TWO)
    stream = 2 * 5 * 4 * 8
    assert (sent(program, 0), sent(program, 1)) == ([stream] * 4, [stream] * 2), "the skip goes straight to stage 2"
    assert bool(sent(program, 1, "backward")) != frozen and holders(program, "rates") == [0, 1, 2]


def test_a_tied_weight_and_its_gradient_travel_once():
    model = nn.Sequential(nn.Embedding(50, 4), nn.Linear(4, 4), nn.Linear(4, 50, bias=False)).double()
    model[2].weight, ids = model[0].weight, torch.randint(50, (8,))
    options = {"strategy": ap.Strategy(microbatches=4, zero=1), "clip_norm": 0.1}
    loss = lambda m, ids: F.cross_entropy(m(ids), ids)  # noqa: E731
    program = assert_matches_one_device(model, loss, [(ids,)] * 2, ap.Mesh(dp=2, pp=2), **options)
    assert sent(program, 0).count(1600) == sent(program, 1, "backward").count(1600) == 1
    assert holders(program, "2.weight") == [0, 2]


def test_the_norm_counts_each_stage_once():
    model = nn.ModuleList([ap.stage(Tensors(w=randn(9)), 0), ap.stage(Tensors(w=randn(16)), 1)])
    options = {"specs": {"0.w": ("tp",)}, "optimizer": sgd(model.parameters()), "clip_norm": 1.0}
    program = parallelized(model, lambda m: m[0].w.sum() + m[1].w.sum(), ap.Mesh(pp=2, tp=2), **options)
    program.step()
    assert program.grad_norm == 5 and holders(program, "1.w") == [2, 3]


def test_two_calls_of_a_model_share_its_stages():
    loss = lambda m, x: (m(x) - m(-x)).square().mean()  # noqa: E731
    program = assert_matches_one_device(chain(), loss, [(randn(4, 4),)], PP2, strategy=TWO)
    assert stages(program) == [[0], [0], [1], [1]] and sent(program, 0) == [2 * 2 * 4 * 8] * 2


def test_pins_hold_and_the_rest_is_balanced():
    model = chain(6)
    ap.stage(model[1], 1)
    program = assert_matches_one_device(model, squares, [(randn(4, 4),)], PP3, strategy=TWO)
    assert stages(program, 6)[:2] == [[0], [1]] and stages(program, 6)[-2:] == [[2], [2]]
    for index, layer in enumerate(model):
        ap.stage(layer, index)
    strategy = ap.Strategy(microbatches=3, schedule="interleaved")
    program = assert_matches_one_device(model, squares, [(randn(4, 4),)], PP2, strategy=strategy)
    assert stages(program, 6) == [[0], [1]] * 3


def test_pins_follow_the_data_and_not_the_order_of_calls():
    model = nn.ModuleList([ap.stage(nn.Linear(4, 4), 1), ap.stage(nn.Linear(4, 4), 0)]).double()
    program = assert_matches_one_device(model, lambda m, x: (m[0](x) * m[1](x)).sum(), [(randn(4, 4),)], PP2)
    assert [holders(program, f"{index}.weight") for index in (0, 1)] == [[1], [0]]


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("pins, calls", [([1, 1, 0, 0], 1), ([0, 0, 1, 1], 2)], ids=["backwards", "twice"])
def test_pins_go_round_the_ranks_again(pins, calls, schedule):
    model, strategy = chain(), ap.Strategy(microbatches=3, schedule=schedule)
    for layer, stage in zip(model, pins):
        ap.stage(layer, stage)
    loss = lambda m, x: squares(m, m(x) if calls == 2 else x)  # noqa: E731
    program = assert_matches_one_device(model, loss, [(randn(5, 4),)], PP2, strategy=strategy)
    assert stages(program) == [[stage] for stage in pins]


def test_a_shared_activation_takes_no_pin():
    shared = nn.Tanh()
    model = nn.Sequential(*(ap.stage(nn.Sequential(nn.Linear(4, 4), shared), at) for at in range(2))).double()
    assert "Pipeline of 2 stages" in assert_matches_one_device(model, squares, [(randn(4, 4),)], PP2).explain()


def test_an_early_penalty_does_not_place_the_weights():
    loss = lambda m, x: sum(p.square().sum() for p in reversed([*m.parameters()])) + squares(m, x)  # noqa: E731
    program = assert_matches_one_device(chain(), loss, [(randn(4, 4),)], PP2, strategy=TWO)
    assert stages(program) == [[0], [0], [1], [1]]


def test_a_late_pin_and_a_rank_without_weights_warn():
    model, x = chain(), randn(4, 4)
    with pytest.warns(ap.AutoparWarning, match="pp=1 store no weights"):
        program = parallelized(model, lambda m, x: squares(m, m(x)), PP2, inputs=(x,))
    ap.stage(model[3], 1)
    with pytest.warns(ap.AutoparWarning, match='"3" was pinned after the first compile'):
        program.evaluate(x)


@pytest.mark.parametrize("pins, ranks, words", [({3: 2}, 2, "last stage is 1"), ({}, 5, "only 4")])
def test_what_cannot_be_cut_is_refused(pins, ranks, words):
    model = chain()
    for index, stage in pins.items():
        ap.stage(model[index], stage)
    with pytest.raises(ap.PlanError, match=words):
        parallelized(model, squares, ap.Mesh(pp=ranks), inputs=(randn(4, 4),))


def test_changing_shapes_keep_the_stages():
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 4), nn.Linear(4, 7)).double()
    batches = [(torch.randint(7, shape),) for shape in [(8, 6), (8, 9), (3, 6), (1, 6)]]
    loss = lambda m, ids: F.cross_entropy(m(ids).flatten(0, 1), ids.flatten())  # noqa: E731
    assert_matches_one_device(model, loss, batches, ap.Mesh(dp=2, pp=2), strategy=ap.Strategy(microbatches=4))


@pytest.mark.parametrize("optimizer", [torch.optim.Muon, torch.optim.Adafactor])
def test_whole_tensor_optimizers(optimizer):
    model, loss = Tensors(a=randn(4, 6), b=randn(6, 4)), lambda m, x: (x @ m.a @ m.b).sin().sum()
    assert_matches_one_device(model, loss, [(randn(4, 4),)] * 2, PP2, strategy=TWO, optimizer=optimizer)


def test_evaluate_function_and_verify():
    plain, x = chain(), randn(5, 4)
    model, average = copy.deepcopy(plain), copy.deepcopy(plain[3][0].weight.detach()) * 0
    program = parallelized(model, squares, PP2, strategy=TWO)
    torch.testing.assert_close(program.evaluate(x), squares(plain, x), **EXACT, check_device=False)
    twice = program.function(lambda x: model(model(x)))
    torch.testing.assert_close(twice(x), plain(plain(x)), **EXACT, check_device=False)
    program.function(lambda: average.lerp_(model[3][0].weight, 0.5))()
    torch.testing.assert_close(average, plain[3][0].weight / 2)
    assert program.verify(x) and stages(program) == [[0], [0], [1], [1]]


def test_a_checkpoint_moves_between_a_pipeline_and_none(tmp_path):
    def run(mesh, seed):
        torch.manual_seed(seed)
        model = chain()
        return parallelized(model, squares, mesh, strategy=TWO, optimizer=torch.optim.AdamW(model.parameters(), 0.1))

    x, unbroken, program = randn(4, 4), run(ap.Mesh(dp=1), 0), run(PP2, 0)
    for mesh in (ap.Mesh(dp=2), PP3, PP2):
        torch.testing.assert_close(program.step(x), unbroken.step(x), **EXACT)
        program.save(tmp_path / "run")
        program = run(mesh, 1)
        program.load(tmp_path / "run")
    torch.testing.assert_close(program.optimizer_state_dict(), unbroken.optimizer_state_dict(), **EXACT)
