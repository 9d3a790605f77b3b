import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar as ap
from tests.support import EXACT, Tensors, assert_matches_one_device, parallelized, randn, sgd, trace_count

MESH, SPECS = ap.Mesh(dp=2, tp=2), {"0.weight": ("tp", None)}


def mlp():
    return nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 3)).double()


def squared(model, x):
    return model(x).square().mean()


def stepped(model, optimizer, x):
    optimizer.zero_grad()
    loss = squared(model, x)
    loss.backward()
    optimizer.step()
    return loss.detach()


def test_three_arguments_are_enough():
    model, x = mlp(), randn(5, 4)
    expected = torch.autograd.grad(squared(model, x), model[0].weight)[0]
    ap.shard_tensor(model[0].weight, MESH, ("tp", None))
    program = ap.parallelize(lambda x: squared(model, x), None, model.parameters())
    torch.testing.assert_close(program.value_and_grad(x)[1]["0.weight"], expected, **EXACT)
    assert (program.mesh, program.spec("2.weight"), program.spec("x")) == (MESH, (None, "tp"), ("dp", None))


def test_with_no_marks_the_mesh_is_all_data_ranks():
    model = mlp()
    program = ap.parallelize(lambda x: squared(model, x), None, model, inputs=(randn(5, 4),))
    assert (program.mesh, program.spec("x"), program.collectives(0)) == (ap.Mesh(dp=1), ("dp", None), [])


def test_params_are_named_by_prefix_owner_or_variable():
    encoder, scale, hidden = mlp(), nn.Parameter(randn(3)), [mlp()]

    def loss(x):
        return (encoder(x) * scale).sum()

    def names(params, function=loss):
        return list(ap.parallelize(function, None, params).value_and_grad(randn(2, 4))[1])

    assert names({"enc": encoder[2], "s": scale}) == ["enc.weight", "enc.bias", "s"]
    assert names([*encoder[2].parameters(), scale]) == ["2.weight", "2.bias", "scale"]
    assert names(hidden[0].parameters(), lambda x: next(iter(hidden))(x).sum())[0] == "0.weight"


def test_batch_tensors_are_named_by_argument_and_path():
    model = mlp()

    def loss(x, batch, *args, scale, **rest):
        return (model(x + batch["y"] + args[0] + rest["z"]) * scale).sum()

    program = ap.parallelize(loss, None, model, mesh=MESH, specs={"batch.y": (None, "tp")})
    program.compile(randn(4, 4), {"y": randn(4, 4)}, randn(4, 4), scale=randn(3), z=randn(4, 4))
    assert [program.spec(name)[0] for name in ("x", "batch.y", "args.0", "scale", "z")] == [
        "dp",
        None,
        "dp",
        None,
        "dp",
    ]


def test_marks_inside_the_loss_and_shard_op():
    def loss(model, x):
        ap.shard_tensor(x, MESH, (None, "dp"))
        hidden = ap.shard_tensor(model[:2](x), MESH, ("tp", "dp"))
        head = ap.shard_op(F.linear, MESH, in_specs=[("dp", None), ("tp", None)], out_specs=[("dp", "tp")])
        return head(hidden, model[2].weight).square().mean()

    program = assert_matches_one_device(mlp(), loss, [(randn(5, 4),)], MESH)
    assert (program.spec("batch.0")[1], program.spec("2.weight")) == ("dp", ("tp", None))


def test_a_mark_on_the_example_holds_for_later_batches():
    example = ap.shard_tensor(torch.empty(4, 4, dtype=torch.float64, device="meta"), MESH, ("tp", "dp"))
    program = parallelized(mlp(), squared, None, inputs=(example,))
    program.value_and_grad(randn(6, 4))
    assert (program.spec("batch.0"), program.local_shape("batch.0", 3)) == (("tp", "dp"), (3, 2))


def test_each_signature_is_traced_once_and_weights_stay_where_they_are():
    model = mlp()

    def loss(x, power):
        return model(x).pow(power).mean()

    plain = copy.deepcopy(model)
    program = ap.parallelize(
        loss, None, model, mesh=MESH, specs=SPECS, optimizer=torch.optim.SGD(model.parameters(), 0)
    )
    for rows, power in [(4, 2), (3, 2), (4, 2), (4, 4), (1, 2), (3, 2)]:
        x = randn(rows, 4)
        torch.testing.assert_close(program.step(x, power=power), plain(x).pow(power).mean(), **EXACT)
        assert program.local_shape("2.weight", 1) == (3, 3)
    assert trace_count(program) == 4


def test_frequent_recompiles_warn_with_the_cause():
    program = parallelized(mlp(), squared, ap.Mesh(dp=1), varying={})
    with pytest.warns(ap.AutoparWarning, match=r"batch\.0 changed"):
        for rows in range(1, 11):
            program.evaluate(randn(rows, 4))


def test_evaluate_follows_the_mode_and_changes_no_weight():
    model, x = nn.Sequential(nn.Linear(4, 64), nn.Dropout(0.5)).double(), randn(4, 4)
    plain = copy.deepcopy(model).eval()
    program = parallelized(model, squared, MESH, SPECS, optimizer=sgd(model.parameters()))
    assert program.evaluate(x) != program.evaluate(x)
    model.eval()
    torch.testing.assert_close(program.evaluate(x), squared(plain, x), **EXACT)


def test_a_scheduler_sets_the_rate_of_each_step(recwarn):
    def make():
        torch.manual_seed(0)
        model = mlp()
        groups = [{"params": model[0].parameters(), "weight_decay": 0.3}, {"params": model[2].parameters(), "lr": 0.2}]
        optimizer = torch.optim.AdamW(groups, lr=0.1)
        return model, optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.2], total_steps=5)

    (model, optimizer, schedule), (plain, plain_optimizer, plain_schedule) = make(), make()
    program = parallelized(model, squared, MESH, SPECS, optimizer=optimizer)
    for x in randn(4, 5, 4):
        torch.testing.assert_close(program.step(x), stepped(plain, plain_optimizer, x), **EXACT)
        schedule.step()
        plain_schedule.step()
    torch.testing.assert_close(program.optimizer_state_dict()["state"], plain_optimizer.state_dict()["state"], **EXACT)
    assert program.optimizer_state_dict()["param_groups"] == plain_optimizer.state_dict()["param_groups"]
    assert not recwarn


class SignOfCentred(torch.optim.Optimizer):
    """An unknown class whose update of an element depends on the whole tensor."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["steps"] = group.get("steps", 0) + 1
            for param in group["params"]:
                param -= group["lr"] * (param.grad - param.grad.mean()).tanh() / group["steps"]


OPTIMIZERS = [
    *(
        "Adadelta",
        "Adafactor",
        "Adagrad",
        "Adam",
        "AdamW",
        "Adamax",
        "ASGD",
        "NAdam",
        "RAdam",
        "RMSprop",
        "Rprop",
        "SGD",
    )
]


@pytest.mark.parametrize("make", [*(getattr(torch.optim, name) for name in OPTIMIZERS), SignOfCentred])
def test_every_optimizer_gives_one_devices_update(make):
    model = nn.Sequential(nn.Linear(4, 2), nn.Tanh(), nn.Linear(2, 3)).double()  # One rank's shards are empty.
    assert_matches_one_device(model, squared, [(x,) for x in randn(3, 5, 4)], ap.Mesh(tp=3), SPECS, optimizer=make)


def test_an_optimizer_that_has_already_stepped_goes_on():
    model, xs = mlp(), randn(3, 5, 4)
    plain = copy.deepcopy(model)
    optimizer, plain_optimizer = (torch.optim.Adam(each.parameters(), 0.1) for each in (model, plain))
    stepped(model, optimizer, xs[0])
    parallelized(model, squared, MESH, SPECS, optimizer=optimizer).step(xs[1])
    gc.collect()
    again = parallelized(model, squared, ap.Mesh(tp=3), {"2.weight": ("tp", None)}, optimizer=optimizer)
    again.step(xs[2])
    for x in xs:
        stepped(plain, plain_optimizer, x)
    torch.testing.assert_close(again.state_dict(), dict(plain.state_dict()), **EXACT)


def test_released_tensors_raise_until_they_are_gathered():
    model, x = mlp(), randn(5, 4)
    plain, optimizer = copy.deepcopy(model), sgd(model.parameters())
    program = parallelized(model, squared, MESH, SPECS, optimizer=optimizer, inputs=(x,))
    squared(model, x)  # Compiling takes nothing.
    program.step(x)
    for use in (lambda: model(x), lambda: model[0](x), model[0].bias.data_ptr, model.half):
        with pytest.raises(ap.AutoparError, match=r"gather\(\)"):
            use()
    with pytest.raises(ap.AutoparError, match=r"program\.step"):
        optimizer.step()
    torch.testing.assert_close(optimizer.state_dict()["state"], program.optimizer_state_dict()["state"], **EXACT)
    optimizer.zero_grad()
    with pytest.raises(ap.PlanError, match="clip_norm"):
        nn.utils.clip_grad_norm_(model.parameters(), 1)
    assert model[0].weight.shape == (7, 4)

    program.gather()
    stepped(plain, sgd(plain.parameters()), x)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), **EXACT)
    assert type(model[0].weight) is nn.Parameter
    for each in (model, plain):
        nn.init.ones_(each[0].weight)
    torch.testing.assert_close(program.evaluate(x), squared(plain, x), **EXACT)


def test_state_is_written_under_inference_mode():
    model, x = nn.Sequential(nn.Linear(4, 7), nn.BatchNorm1d(7)).double(), randn(5, 4)
    plain, program = copy.deepcopy(model), parallelized(model, squared, MESH, SPECS)
    with torch.inference_mode():
        torch.testing.assert_close(program.evaluate(x), squared(plain, x), **EXACT)
    torch.testing.assert_close(program.state_dict(), dict(plain.state_dict()), **EXACT)


def test_state_dict_has_the_models_keys_and_is_a_copy():
    model = nn.ModuleDict({"embed": nn.Embedding(5, 4), "head": nn.Linear(4, 5)}).double()
    model.head.weight = model.embed.weight
    model.register_buffer("kept", randn(2))
    model.register_buffer("derived", randn(2), persistent=False)
    expected = copy.deepcopy(model.state_dict())
    program = parallelized(model, lambda m, ids: m.head(m.embed(ids)).sum(), MESH, {"head.weight": (None, "tp")})
    for _ in range(2):
        saved = program.state_dict()
        assert list(saved) == list(expected)
        torch.testing.assert_close(saved, dict(expected), rtol=0, atol=0)
        saved["kept"].zero_()
        program.evaluate(torch.arange(4))


def test_a_plan_for_many_ranks_needs_no_weights():
    with torch.device("meta"):
        model, x = nn.Sequential(nn.Linear(2**14, 2**16), nn.Linear(2**16, 2**14)), torch.empty(4096, 2**14)
    program = parallelized(model, squared, ap.Mesh(dp=64, tp=8), SPECS, inputs=(x,))
    assert program.local_shape("1.weight", 511) == (2**14, 2**13)
    assert {record.axes for record in program.collectives(511)} == {("dp",), ("tp",)}


def test_a_loss_with_no_arguments_compiles_at_once():
    model = Tensors(w=randn(5))
    program = ap.parallelize(lambda: model.w.square().sum(), None, model, mesh=ap.Mesh(tp=2), specs={"w": ("tp",)})
    assert program.local_shape("w", 1) == (2,)


def test_a_used_up_iterator_of_params_is_refused():
    model = mlp()
    sgd(params := model.parameters())
    with pytest.raises(ap.SpecError, match="used-up"):
        ap.parallelize(lambda x: squared(model, x), None, params)


def test_equal_results_are_separate_tensors():
    program = parallelized(mlp(), lambda model, x: (model(x), model(x)), MESH, SPECS)
    first, second = program.evaluate(randn(5, 4))
    first.zero_()
    assert second.any()
    assert all("val" in node.meta for node in program.graph(0).graph.nodes)


def test_functions_predict_and_update_in_place_on_the_same_state():
    def average(nets):
        torch._foreach_lerp_(list(nets.ema.parameters()), list(nets.model.parameters()), 0.5)

    plain = nn.ModuleDict({"model": mlp(), "ema": mlp().requires_grad_(False)})
    nets, plain_optimizer = copy.deepcopy(plain), sgd(plain.parameters())
    specs = {"model.0.weight": ("tp", None), "x": ("dp", None)}
    program = ap.parallelize(
        lambda x: squared(nets.model, x), None, nets, mesh=MESH, specs=specs, optimizer=sgd(nets.parameters())
    )
    update, predict = program.function(lambda: average(nets)), program.function(lambda rows: {"y": nets.ema(rows)})
    for x in randn(3, 5, 4):
        assert update() is None
        program.step(x)
        with torch.no_grad():
            average(plain)
        stepped(plain.model, plain_optimizer, x)
        torch.testing.assert_close(predict(x), {"y": plain.ema(x)}, **EXACT)
    assert program.spec("model.2.weight") == (None, "tp")
    torch.testing.assert_close(program.state_dict(), dict(plain.state_dict()), **EXACT)


def test_state_dict_has_a_modules_extra_state():
    class Versioned(nn.Linear):
        def get_extra_state(self):
            return {"kind": "versioned"}

        def set_extra_state(self, state):
            self.kind = state["kind"]

    program, plain = parallelized(Versioned(4, 3).double(), squared, ap.Mesh(dp=2)), Versioned(4, 3)
    program.evaluate(randn(2, 4))
    plain.load_state_dict(program.state_dict())
    assert plain.kind == "versioned"


def test_a_program_that_is_dropped_takes_its_memory_with_it():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())

    def loss(model, x):
        return ap.shard_tensor(model(x), MESH, ("dp", None)).sum()

    program = parallelized(model, loss, MESH, SPECS, optimizer=optimizer, strategy=ap.Strategy(zero=1))
    program.step(randn(4, 4))
    kept = [weakref.ref(each) for each in (model[0].weight, optimizer, program, program._plan("graph").graph.fx)]
    del model, optimizer, program
    gc.collect()
    gc.collect()  # The first one frees what the weak tables held.
    assert [each() is None for each in kept] == [True] * 4
