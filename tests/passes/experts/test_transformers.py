"""Every path of transformers' `integrations/moe.py`."""

import functools
from types import SimpleNamespace

import peft
import pytest
import torch
from torch import nn
from transformers.integrations import moe

import autopar as ap
from autopar.ir.kernels import own
from autopar.ir.nodes import op_name, operands
from tests.passes.experts.styles import FLOAT32, assert_is_routed, assert_stays_on_its_ranks, recognized
from tests.support import EXACT, assert_matches_one_device, never_giving_up_symbols, parallelized

EXPERTS, WIDTH, INNER = 4, 8, 16
PLAIN = {"has_bias": False, "is_transposed": False, "has_gate": True, "has_post_expert_norm": False}
OTHERWISE = {name: not value for name, value in PLAIN.items()}


@functools.cache
def experts_class(**options):
    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn, up = EXPERTS, nn.SiLU(), "gate_up_proj" if options["has_gate"] else "up_proj"
            for name, shape in {up: (INNER * (1 + options["has_gate"]), WIDTH), "down_proj": (WIDTH, INNER)}.items():
                stored = shape[::-1] if options["is_transposed"] else shape
                self.register_parameter(name, nn.Parameter(torch.randn(EXPERTS, *stored) / 3))
                if options["has_bias"]:
                    self.register_parameter(f"{name}_bias", nn.Parameter(torch.randn(EXPERTS, shape[0])))
            self.scale = nn.Parameter(torch.randn(EXPERTS, WIDTH)) if options["has_post_expert_norm"] else None

        def _apply_post_expert_norm(self, out, ids):
            return torch.rms_norm(out, (WIDTH,)) * self.scale[ids]

    return moe.use_experts_implementation(Experts, **options)


class Layer(nn.Module):
    def __init__(self, implementation, **options):
        super().__init__()
        self.first, self.router = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, EXPERTS)
        self.experts = experts_class(**PLAIN | options)(SimpleNamespace(_experts_implementation=implementation))

    def forward(self, x, ids=None):
        x = self.first(x).flatten(0, 1)
        gates, chosen = self.router(x).float().softmax(-1).topk(2)
        return self.experts(x, chosen if ids is None else ids.flatten(0, 1), gates).float().sin().mean()


def loss(model, *batch):
    return model(*batch)


def assert_has_the_agreed_form(program):
    graph = recognized(program)
    first = graph.calls(own.routed_mm.default)[0]
    copies = operands(first)[0]
    while op_name(copies.target) == "to_copy":
        (copies,) = operands(copies)
    assert [op_name(node.target) for node in (copies, *operands(copies))] == ["reshape", "expand"]
    for outer in graph.calls(own.routed_outer.default):
        assert {op_name(user.target) for user in outer.users} <= {"like", "to_copy"}
        assert all(op_name(later.target) != "transpose" for user in outer.users for later in user.users)


@pytest.mark.parametrize("options", [PLAIN, OTHERWISE], ids=["plain", "otherwise"])
@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm", pytest.param("auto", marks=pytest.mark.long)])
def test_each_implementation(implementation, options):
    assert_has_the_agreed_form(assert_stays_on_its_ranks(loss, Layer(implementation, **options)))


@pytest.mark.parametrize("options", [PLAIN, pytest.param(OTHERWISE, marks=pytest.mark.long)], ids=str)
def test_the_loop_for_devices_without_the_kernel(monkeypatch, options):
    monkeypatch.setattr(moe, "_can_use_grouped_mm", lambda *_: False)
    model, x = Layer("grouped_mm", **options).double(), torch.randn(5, 3, WIDTH).double()
    assert_has_the_agreed_form(assert_stays_on_its_ranks(loss, model, (x,), EXACT | {"rtol": 1e-5, "atol": 1e-7}))


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
@pytest.mark.parametrize("autocast", [True, pytest.param(False, marks=pytest.mark.long)])
def test_bfloat16(implementation, autocast):
    def mixed(model, x):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            return model(x)

    dtype = torch.float32 if autocast else torch.bfloat16
    model, x = Layer(implementation, has_bias=True).to(dtype), torch.randn(5, 3, WIDTH, dtype=dtype)
    assert_has_the_agreed_form(assert_stays_on_its_ranks(mixed, model, (x,), {"rtol": 0.03, "atol": 0.01}))


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
def test_frozen_experts_and_no_gradients_at_all(implementation):
    model, x = Layer(implementation, **OTHERWISE), torch.randn(5, 3, WIDTH)
    model.experts.requires_grad_(False)
    assert_stays_on_its_ranks(loss, model)
    program = parallelized(model, loss, ap.Mesh(dp=2))
    with torch.no_grad():
        expected = Layer.forward(model, x)
        torch.testing.assert_close(program(x), expected)
    assert_is_routed(program)


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
@pytest.mark.parametrize("sentinels", [True, pytest.param(False, marks=pytest.mark.long)])
def test_ids_that_come_with_the_batch(implementation, sentinels):
    """Transformers' own expert parallelism gives the tokens of other ranks' experts an id past the last."""
    model, ids = Layer(implementation, has_bias=True), torch.randint(EXPERTS + sentinels, (5, 3, 2))
    model.experts._is_expert_parallel = sentinels
    assert_stays_on_its_ranks(loss, model, (torch.randn(5, 3, WIDTH), ids))


@pytest.mark.parametrize("implementation", ["grouped_mm", pytest.param("batched_mm", marks=pytest.mark.long)])
def test_lengths_that_change(implementation):
    batches = [(torch.randn(4, length, WIDTH),) for length in (3, 5, 9)]
    with never_giving_up_symbols():
        model = Layer(implementation, has_bias=True)
        program = assert_matches_one_device(model, loss, batches, ap.Mesh(dp=2), tolerance=FLOAT32)
    assert program.compiles == 2
    assert_is_routed(program)


def test_the_graph_does_not_grow_with_the_batch():
    def size(rows):
        program = parallelized(Layer("grouped_mm"), loss, ap.Mesh(dp=2))
        program.compile(torch.empty(rows, 2**20, WIDTH, device="meta"))
        return len(program._engine.compiler.cache.entries[-1].graph.fx.nodes)

    assert size(2) == size(256)


def test_adapters_on_the_experts_weights():
    """peft registers a parametrization in each forward, and removes it again."""
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False)
    model, specs = peft.get_peft_model(Layer("grouped_mm"), config), {"*.down_proj": ("dp", None, None)}
    batches = [(torch.randn(4, length, WIDTH),) for length in (3, 5)]
    program = assert_matches_one_device(model, loss, batches, ap.Mesh(dp=2), specs, tolerance=FLOAT32)
    assert "all_gather" not in {record.kind for record in program.collectives(0)}
