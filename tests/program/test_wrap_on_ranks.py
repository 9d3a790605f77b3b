"""`ap.wrap` on real processes, against `DistributedDataParallel`."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import autopar as ap
from autopar.passes.sharding import keys
from autopar.program.wrap import trainers_strategy
from tests.passes.sharding.test_sequence import logits, tiny
from tests.program.test_ordinary_loop import TP, Net, assert_same_gradients

pytestmark = pytest.mark.long


def contrastive(results):
    everyone = torch.cat(torch.distributed.nn.all_gather(results["side"][:3]))
    return (results["side"] @ everyone.T).logsumexp(1).mean()


def train_beside_ddp(mesh, specs, strategy, loss, norm):
    torch.manual_seed(0)
    plain = Net(norm)
    model = ap.wrap(copy.deepcopy(plain), mesh=mesh, specs=specs, strategy=strategy)
    program = ap.program_of(model)
    ddp = DistributedDataParallel(plain, find_unused_parameters=True)
    optimizers = [torch.optim.AdamW(each.parameters(), lr=0.05) for each in (plain, model)]
    torch.manual_seed(program.data_rank)
    lengths = iter([[4, 4, 4, 6, 4, 8, 4], [6, 4, 8, 8, 10, 6, 4]][program.data_rank])
    for count in (1, 3, 2, 1):
        for _ in range(count):
            x = torch.randn(next(lengths), 6, dtype=torch.float64)
            values = [loss(call(x)) for call in (ddp, model)]
            torch.testing.assert_close(values[1], values[0])
            for value in values:
                value.backward()
        optimizers[0].step()
        optimizers[1].step()
        assert_same_gradients(model, plain)
        plain.zero_grad()
        model.zero_grad()
    for buffer in plain.buffers():
        dist.broadcast(buffer, 0)
    torch.testing.assert_close(program.state_dict(), plain.state_dict())
    return model


def own_loss(results):
    return results["loss"]


def on_two_data_ranks():
    for zero in range(4):
        model = train_beside_ddp(ap.Mesh(dp=2), None, ap.Strategy(zero=zero), contrastive, nn.BatchNorm1d)
        if zero < 3 and ap.rank() == 1:  # As under DDP, one rank may evaluate alone.
            with torch.no_grad():
                assert model.eval()(torch.zeros(3, 6, dtype=torch.float64))["side"].shape == (3, 2)
        train_beside_ddp(ap.Mesh(dp=2), None, ap.Strategy(zero=zero, microbatches=2), own_loss, nn.LayerNorm)


def on_four_ranks():
    for zero in (0, 1, 3):
        train_beside_ddp(ap.Mesh(dp=2, tp=2), TP, ap.Strategy(zero=zero), contrastive, nn.LayerNorm)
        train_beside_ddp(ap.Mesh(dp=2, pp=2), None, ap.Strategy(zero=zero, microbatches=2), own_loss, nn.LayerNorm)


def test_data_ranks_with_batches_of_their_own_match_ddp():
    ap.launch(on_two_data_ranks, 2)


def test_with_tensor_parallelism_and_pipelines_too():
    ap.launch(on_four_ranks, 4)


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = tiny(context=8)

    def forward(self, ids):
        return logits(self.weights, ids)


def on_cut_sequences():
    for zero, way in [(0, "ring"), (1, "heads"), (3, "gather")]:
        keys.fastest = lambda seconds, way=way: way if way in seconds else "ring"
        torch.manual_seed(0)
        plain = Language()
        model = ap.wrap(copy.deepcopy(plain), mesh=ap.Mesh(dp=2, cp=2), strategy=ap.Strategy(zero=zero))
        program, ddp = ap.program_of(model), DistributedDataParallel(plain)
        optimizers = [torch.optim.SGD(each.parameters(), lr=0.05) for each in (plain, model)]
        torch.manual_seed(program.data_rank)
        lengths = iter([[8, 5, 1, 2, 6], [1, 8, 3, 7, 7]][program.data_rank])
        for count in (1, 2, 2):
            for _ in range(count):
                ids = torch.randint(11, (2, next(lengths)))
                values = [call(ids).sin().mean() for call in (ddp, model)]
                torch.testing.assert_close(values[1], values[0])
                for value in values:
                    value.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        torch.testing.assert_close(program.state_dict(), plain.state_dict())
        assert program.spec("ids") == (None, "cp")
    with torch.no_grad():
        results = model(ids)
        if program.data_rank == 1:  # The other has no need to look.
            torch.testing.assert_close(results, plain(ids))
    results = model(ids)
    with pytest.raises(ap.RankError, match="out of step"):
        results.sum() if ap.rank() == 0 else model(ids)


def test_ranks_along_cp_share_a_batch_and_cut_its_sequence():
    ap.launch(on_cut_sequences, 4)


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(6, 64), nn.Tanh(), nn.Linear(64, 6)) for _ in range(4))
        self.register_buffer("has_seen", torch.zeros(6, dtype=torch.bool))
        self.double()

    def forward(self, x):
        self.has_seen |= x[0] > 0
        for layer in self.layers:
            x = x + layer(x)
        return x.square().mean()


def weigh_and_plan_apart():
    for strategy in (ap.Strategy(microbatches=2), ap.Strategy(zero=3, recompute="auto", memory_limit=4_500_000)):
        torch.manual_seed(0)
        plain = Deep()
        model = ap.wrap(copy.deepcopy(plain), strategy=strategy)
        for weights in ([1, 3], [1, 3], [2, 6], [0.5, 0]):
            batches = [torch.randn(rows, 6, dtype=torch.float64) for rows in (4, 2000)]
            (model(batches[ap.rank()]) * weights[ap.rank()]).backward()
            (plain(batches[0]) * weights[0] / 2).backward()
            has_seen = plain.has_seen.clone()
            (plain(batches[1]) * weights[1] / 2).backward()
            plain.has_seen.copy_(has_seen)
            assert_same_gradients(model, plain)
        torch.testing.assert_close(ap.program_of(model).state_dict(), plain.state_dict())
    assert ap.program_of(model).verify(batches[0])
    with pytest.raises(ap.PlanError, match="different batches"):
        ap.program_of(model).verify(batches[ap.rank()])


def test_data_ranks_may_weigh_their_losses_and_fill_their_memory_differently():
    ap.launch(weigh_and_plan_apart, 2)


def skip_a_backward():
    model = ap.wrap(Net())
    for step in range(3):
        loss = model(torch.zeros(4, 6, dtype=torch.float64))["loss"]
        if step < 2 or ap.rank():
            loss.backward()
    torch.optim.SGD(model.parameters()).step()


def differ_within_a_data_rank():
    model = ap.wrap(Net(), mesh=ap.Mesh(dp=2, tp=2), specs=TP)
    model(torch.full((4, 6), float(ap.rank()), dtype=torch.float64))


def use_other_weights():
    results = ap.wrap(Net())(torch.zeros(4, 6, dtype=torch.float64))
    results["loss" if ap.rank() else "side"].sum().backward()


@pytest.mark.parametrize(
    ("script", "ranks", "message"),
    [
        (skip_a_backward, 2, "out of step"),
        (differ_within_a_data_rank, 4, "share a data rank"),
        (use_other_weights, 2, "same weights"),
    ],
)
def test_ranks_that_fall_out_of_step_get_an_error(script, ranks, message):
    with pytest.raises(ap.RankError, match=message):
        ap.launch(script, ranks)


def plan_for_other_lengths():
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(512, 2048), nn.ReLU(), nn.Linear(2048, 512))
    mesh = ap.Mesh(dp=2, tp=2)
    model = ap.wrap(copy.deepcopy(plain), mesh=mesh, strategy=trainers_strategy(mesh, None, ap.Strategy()))
    program = ap.program_of(model)
    x = torch.ones([1, 2000][program.data_rank], 512)
    result = model(x)
    torch.testing.assert_close(result + 0, plain(x))
    result.sum().backward()
    specs = [None] * 4
    dist.all_gather_object(specs, [program.spec(name) for name, _ in plain.named_parameters()])
    assert all(each == specs[0] for each in specs)


def test_data_ranks_follow_the_first_ones_plan():
    ap.launch(plan_for_other_lengths, 4)


def test_a_rank_that_chose_otherwise_takes_the_first_ones_specs():
    plain, x = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 4)), torch.ones(3, 4)
    model = ap.wrap(copy.deepcopy(plain), mesh=ap.Mesh(tp=2), strategy=ap.Strategy(auto=True))
    ap.program_of(model)._engine.compiler.first_of = lambda own: [{"0.weight": [None, ["tp"]]}, 0, []]
    torch.testing.assert_close(model(x) + 0, plain(x))
    assert ap.program_of(model).spec("0.weight") == (None, "tp")


def with_cut_experts():
    import transformers as hf

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    sizes |= {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "vocab_size": 11}
    for zero in (0, 3):
        torch.manual_seed(0)
        plain = hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(use_cache=False, **sizes))
        options = {"specs": {"*.experts.*": ("ep", None, None)}, "strategy": ap.Strategy(zero=zero), "timeout": 120}
        model = ap.wrap(copy.deepcopy(plain), mesh=ap.Mesh(dp=2, ep=2), **options)
        program, ddp = ap.program_of(model), DistributedDataParallel(plain)
        optimizers = [torch.optim.SGD(each.parameters(), lr=0.05) for each in (plain, model)]
        torch.manual_seed(program.data_rank)
        for shape in [[(4, 5), (1, 6), (3, 4)], [(2, 7), (2, 5), (1, 2)]][program.data_rank]:
            ids = torch.randint(11, shape)
            values = [call(input_ids=ids, labels=ids).loss for call in (ddp, model)]
            torch.testing.assert_close(values[1], values[0])
            for value, optimizer in zip(values, optimizers):
                value.backward()
                optimizer.step()
                optimizer.zero_grad()
        torch.testing.assert_close(program.state_dict(), plain.state_dict())


def test_ranks_that_share_a_batch_cut_its_tokens_and_the_experts():
    ap.launch(with_cut_experts, 4)
