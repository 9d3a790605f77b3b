"""How a rank's graph is cut into runs and called, with eager ops standing in for Inductor."""

import copy
import gc
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn

import autopar as ap
from autopar.ir import onednn
from autopar.ir.runs import RANGE_CHECKED
from autopar.rank.kernels import fused
from autopar.runtime.inductor import backend, compiled, indices
from examples.gpt import next_token_loss
from tests import random_programs
from tests.models.families import FLOAT32_INSIDE, LLAMA_SPECS, gpt2, llama, text_batch, text_loss
from tests.replicas import MODES, assert_follows, batches, both, mlp, squares
from tests.runtime.inductor.cases import STRATEGIES, check_precision, check_strategy, gpt
from tests.support import EXACT, Tensors, assert_matches_one_device, never_giving_up_symbols, parallelized, randn, sgd

INDUCTOR = ap.Strategy(inductor=True)


@pytest.fixture(autouse=True)
def compiles(monkeypatch):
    """The runs that were compiled. The stand-in's code holds its caller to Inductor's terms."""
    runs = []

    def compile_function(function, like):
        types = [(x.shape, x.stride(), x.dtype) for x in like]
        runs.append(getattr(function, "func", function).__self__._run)

        def code(inputs):
            assert [(x.shape, x.stride(), x.dtype) for x in inputs] == types
            return function(*(inputs.pop(0) for _ in types))

        return code

    monkeypatch.setattr(backend, "compile_function", compile_function)
    monkeypatch.setattr(backend.inductor, "has_cpp_compiler", lambda: True)
    monkeypatch.setattr(compiled, "_shared", weakref.WeakValueDictionary())
    return runs


@pytest.fixture(autouse=True)
def symbolic_compiles(monkeypatch):
    """The graphs with symbols that were traced for Inductor. Such a graph is right only where its guards hold."""
    modules = []

    def compile_module(module, like, options):
        modules.append(module)
        count = sum(isinstance(each, torch.SymInt) for each in like)
        symbols = [each.node.expr for each in like[:count]]

        def code(inputs):
            def at(numbers):
                return [n if isinstance(n, int) else n.node.expr.subs(zip(symbols, inputs)) for n in numbers]

            for x, fake in zip(inputs[count:], like[count:], strict=True):
                assert list(x.shape) == at(fake.shape)
                assert all(size < 2 or a == b for size, a, b in zip(x.shape, x.stride(), at(fake.stride())))
            return module(*(inputs.pop(0) for _ in like))

        return code

    monkeypatch.setattr(backend.inductor, "compile_module", compile_module)
    return modules


@pytest.mark.parametrize(
    ("mesh", "specs", "options"),
    [
        (ap.Mesh(dp=1), {}, {}),
        pytest.param(ap.Mesh(cp=2), {"batch.0": (None, "cp", None)}, {}, marks=pytest.mark.long),
        pytest.param(ap.Mesh(pp=2), {}, {"microbatches": 2}, marks=pytest.mark.long),
    ],
)
def test_later_lengths_compile_no_run_again(mesh, specs, options, symbolic_compiles):
    def loss(model, x):
        y = nn.functional.dropout(model(x), 1e-12)[:, 1:]
        return (y * x.shape[1] ** -0.5).softmax(1).amax(1).square().sum() / x.shape[1]

    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()
    options = {"strategy": ap.Strategy(inductor=True, **options), "varying": {"batch.0": 1}}
    program, counts = parallelized(copy.deepcopy(model), loss, mesh, specs, **options), []
    for x in (randn(4, length, 3) for length in (7, 10, 13)):
        with never_giving_up_symbols():
            result, gradients = program.value_and_grad(x)
        expected = loss(model, x)
        wanted = torch.autograd.grad(expected, list(model.parameters()))
        torch.testing.assert_close((result, *gradients.values()), (expected, *wanted), **EXACT)
        counts.append(len(symbolic_compiles))
    assert counts[0] == counts[-1] > 0 and program.compiles == 1


@pytest.mark.long
def test_llama_compiles_no_run_again(symbolic_compiles):
    def run(shapes):
        model, mesh, options = llama(num_hidden_layers=1), ap.Mesh(tp=2), {"varying": {"batch.*": (0, 1)}}
        given, before = [text_batch(*shape) for shape in shapes], len(symbolic_compiles)
        options |= {"strategy": INDUCTOR, "tolerance": FLOAT32_INSIDE}
        assert_matches_one_device(model, text_loss, given, mesh, LLAMA_SPECS, **options)
        return len(symbolic_compiles) - before

    with never_giving_up_symbols():
        assert run([(4, 7)]) == run([(4, 7), (6, 10), (3, 13)]) > 0


def test_a_run_that_takes_no_symbols_is_compiled_for_each_size(monkeypatch, compiles):
    def loss(model, x):
        return (x * model.w).tanh().sum() / x.shape[0]

    monkeypatch.setattr(backend, "compile_for_all_sizes", lambda *_: 1 / 0)
    given, options = [(randn(rows, 3),) for rows in (4, 5, 4)], {"strategy": INDUCTOR, "varying": {"batch.0": 0}}
    assert_matches_one_device(Tensors(w=randn(3)), loss, given, ap.Mesh(dp=1), **options)
    assert len(compiles) == 2 * len(set(map(id, compiles))) > 0


def test_what_inductor_assumes_of_a_size_is_a_guard(monkeypatch, symbolic_compiles):
    stand_in = backend.inductor.compile_module

    def assuming(module, like, options):
        is_short, code = bool(like[0] < 6), stand_in(module, like, options)
        return lambda inputs: code(inputs) if (inputs[0] < 6) == is_short else pytest.fail("a guard was ignored")

    monkeypatch.setattr(backend.inductor, "compile_module", assuming)
    program = parallelized(
        Tensors(w=randn(3)), lambda m, x: (x * m.w).tanh().sum(), None, strategy=INDUCTOR, varying={"batch.0": 0}
    )
    for rows in (4, 5, 7, 3, 9):
        program.evaluate(randn(rows, 3))
    assert len(symbolic_compiles) == 2


def ops_of(runs):
    return {str(node.target) for run in runs for node in run.nodes}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.long] * (name == "auto")) for name in STRATEGIES]
)
def test_a_strategy(name, compiles):
    check_strategy(name)
    assert {"aten.native_layer_norm.default", "aten.native_layer_norm_backward.default"} <= ops_of(compiles)


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_dropout_evaluate_and_function(precision, compiles):
    check_precision(precision)
    assert "autopar.random_bits.default" in ops_of(compiles)


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_replicas(mode, compiles):
    assert_follows(*both(ap.Mesh(dp=2), ap.Decentralized(**mode), strategy={"inductor": True}), batches(2, 5))
    assert compiles


@pytest.mark.long
@pytest.mark.parametrize("seed", range(40))
def test_a_random_program(seed):
    random_programs.check(seed, inductor=True)


def test_buffers_are_written_and_verify_runs_the_same_code(compiles):
    model, batch = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)).double(), (randn(5, 3),)
    assert parallelized(copy.deepcopy(model), squares, ap.Mesh(dp=2), strategy=INDUCTOR).verify(*batch) and compiles
    assert_matches_one_device(model, squares, [batch], ap.Mesh(dp=2), strategy=INDUCTOR)


def test_equal_layers_and_ranks_share_a_compile(compiles):
    counts = []
    for layers, ranks in [(2, 2), (4, 3)]:
        model, batch = gpt(layers, rows=ranks * layers)
        parallelized(model, next_token_loss, ap.Mesh(dp=ranks), strategy=INDUCTOR).evaluate(*batch)
        counts.append(len(compiles) - sum(counts))
    assert counts[0] == counts[1] < 6


def test_the_gathers_of_zero_3_do_not_split_a_norm(compiles):
    strategy = ap.Strategy(inductor=True, zero=3, bucket_bytes=2**16)
    parallelized(llama(num_hidden_layers=3), text_loss, ap.Mesh(dp=2), strategy=strategy).evaluate(*text_batch(4))
    norming = [ops_of([run]) for run in compiles if "aten.rsqrt.default" in ops_of([run])]
    assert norming and all("aten.mm.default" in each for each in norming)


def test_runs_that_differ_in_a_number_do_not():
    x = torch.arange(3)
    programs = [
        ap.parallelize(lambda x, n=n: (x.float().sum(), (x + n) * x), None, {}, strategy=INDUCTOR) for n in (1, 1.0)
    ]
    assert [program.evaluate(x)[1].dtype for program in programs] == [torch.int64, torch.float32]


def test_other_strides_compile_again(compiles):
    scale = randn(4, 4)
    model = Tensors(w=randn(4, 4))
    program = parallelized(model, lambda m, x: (m.w * x * scale).tanh().sum(), ap.Mesh(dp=1), strategy=INDUCTOR)
    program.evaluate(scale)
    (run,) = compiles
    shared, inputs = (
        compiled.compiled_run(run, program._engine.device),
        [randn(4, 4).to(program._engine.device) for _ in range(3)],
    )
    for given in (inputs, [x.t() for x in inputs], inputs):
        torch.testing.assert_close(shared.call(list(given))[0], (given[0] * given[1] * given[2]).tanh().sum(), **EXACT)
    assert len(compiles) == 2


def test_outputs_get_their_own_memory_if_the_compiler_shares_it(monkeypatch):
    def simplifying(function, like):
        def code(inputs):
            known = inputs[:]
            for value in function(*inputs):
                known.append(next((x for x in known if x.shape == value.shape and torch.equal(x, value)), value))
            return known[len(inputs) :]

        return code

    def loss(model, x):
        return (model.a * x * 1).sum() + (model.b * 1 * x).sum()

    monkeypatch.setattr(backend, "compile_function", simplifying)
    model, data = Tensors(a=randn(4, 3), b=randn(4, 3)), [(randn(4, 3),)] * 2
    assert_matches_one_device(model, loss, data, ap.Mesh(dp=1), strategy=INDUCTOR, clip_norm=0.1)


@pytest.mark.parametrize("op", [lambda x, i: x[i], lambda x, i: x * (7 // i)])
def test_ops_that_refuse_bad_values_stay_outside(op, compiles):
    program = parallelized(mlp(), lambda m, x, i: op(m(x), i).exp().sum(), None, strategy=INDUCTOR)
    program.evaluate(randn(4, 3), torch.ones(4, 2, dtype=torch.int64))
    assert compiles and not any(name in each for each in ops_of(compiles) for name in ("index", "div"))


@pytest.mark.parametrize("mesh", [ap.Mesh(dp=2), ap.Mesh(tp=2)], ids=str)
@pytest.mark.parametrize("bad", [-1, 11])
@pytest.mark.parametrize("which", [0, 1], ids=["token", "label"])
def test_look_ups_and_the_loss_are_compiled_and_still_refuse_a_bad_index(which, bad, mesh, compiles):
    model, batch = gpt(layers=1)
    specs = {"tokens.weight": ("tp", None)} if "tp" in mesh.names else None
    program = assert_matches_one_device(model, next_token_loss, [batch], mesh, specs, strategy=INDUCTOR)
    wanted = ["autopar.lookup", "autopar.pick"] if specs else ["aten.nll_loss_forward"]
    assert {f"{name}.default" for name in ["aten.embedding", *wanted]} <= ops_of(compiles)
    batch[which][2, 1] = bad
    with pytest.raises(IndexError, match=r"out of (range|bounds)"):
        program.step(*batch)


@pytest.mark.parametrize("ignored", [None, -100, -1, 5, 2])
def test_on_an_accelerator_a_bad_index_is_one_that_is_too_large(ignored):
    index = torch.tensor([-100, -1, 0, 4, 5, 6])
    given = indices.beyond_if_negative(index, 5, ignored)
    is_good = ((index >= 0) & (index < 5)) | (index == ignored)
    assert torch.equal(given[is_good], index[is_good])
    assert all(each >= 5 and each != ignored for each in given[~is_good].tolist())


@pytest.mark.parametrize("axis", ["dp", "tp"])
def test_no_wide_logits_and_no_cheap_result_pass_between_runs(axis, compiles):
    model, ids = llama(vocab_size=302).float(), torch.randint(53, (4, 9))
    specs = {"lm_head.weight": ("tp", None)} if axis == "tp" else None
    options = {"strategy": INDUCTOR, "precision": "bf16", "optimizer": sgd(model.parameters())}
    parallelized(model, lambda m, x: m(input_ids=x, labels=x).loss, ap.Mesh(**{axis: 2}), specs, **options).step(ids)
    passed = [node for run in compiles for node in run.outputs]
    assert {n.meta["val"].dtype for n in passed if n.meta["val"].numel() == 2 * 9 * 302} == {torch.bfloat16}
    assert not any(node.target is torch.ops.aten.silu.default for node in passed)
    assert axis == "tp" or "aten.copy_.default" in ops_of(compiles)  # Gradients are cast into their buckets.


def test_tiny_runs_and_inspection_compile_nothing(compiles):
    program = parallelized(mlp(), squares, ap.Mesh(dp=2), strategy=INDUCTOR, inputs=(randn(4, 3),))
    assert "Inductor" in program.explain() and "tanh" in program.graph(0).code and program.estimate()
    parallelized(Tensors(w=randn(3, 3)), lambda m, x: (x @ m.w.t()).sum(), None, strategy=INDUCTOR).evaluate(
        randn(2, 3)
    )
    assert not compiles


def test_a_run_goes_with_its_program():
    program = parallelized(mlp(), squares, ap.Mesh(dp=1), strategy=INDUCTOR)
    program.evaluate(randn(4, 3))
    assert compiled._shared
    del program
    gc.collect()
    assert not compiled._shared


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_onednn_products_stay(monkeypatch):
    calls, real = [], fused.onednn_linear
    monkeypatch.setattr(onednn, "_fewest_products", lambda: 2**21)
    monkeypatch.setattr(fused, "onednn_linear", lambda *args: calls.append(1) or real(*args))
    model, batch = nn.Sequential(nn.Linear(128, 256), nn.Tanh(), nn.Linear(256, 2)), (torch.randn(256, 128),)
    assert_matches_one_device(model, squares, [batch], ap.Mesh(dp=2), tolerance={}, strategy=INDUCTOR, device="cpu")
    assert len(calls) == 8


@pytest.mark.parametrize("shape", [(), (7,), (50, 70), (3, 0, 2), (3, 4, 5, 6)])
def test_the_hash_without_overflow_gives_the_same_bits(shape):
    key, indices = torch.tensor(-(2**62) - 12345), [torch.arange(size) * 3 for size in shape]
    found = backend._random_bits(key, torch.tensor(3) if shape else 3, indices)
    assert torch.equal(found, torch.ops.autopar.random_bits(key, 3, indices))


def test_layers_with_dropout_share_a_compile(compiles):
    def count(layers):
        model = gpt2(dropout=0.1, n_layer=layers)
        parallelized(model, text_loss, ap.Mesh(dp=1), strategy=INDUCTOR).value_and_grad(*text_batch(layers))
        return len(compiles)

    assert 2 * count(3) == count(5)


def test_a_failed_compile_is_an_error_with_the_users_line(monkeypatch):
    monkeypatch.setattr(backend, "compile_function", lambda *_: 1 / 0)
    program = parallelized(mlp(), squares, ap.Mesh(dp=2), strategy=INDUCTOR)
    with pytest.raises(ap.PlanError, match=r"(?s)Inductor cannot compile.*replicas.py.*ZeroDivision.*inductor=False"):
        program.evaluate(randn(4, 3))


def test_export_says_that_its_code_is_uncompiled(tmp_path):
    program = parallelized(mlp(), squares, ap.Mesh(dp=2), strategy=INDUCTOR, inputs=(randn(4, 3),))
    with pytest.warns(ap.AutoparWarning, match="uncompiled"):
        program.export(tmp_path / "out")


def test_the_field(tmp_path):
    ap.Plan(ap.Mesh(dp=2), {}, INDUCTOR).save(tmp_path / "plan.json")
    assert ap.Plan.load(tmp_path / "plan.json").strategy == INDUCTOR
    with pytest.raises(ap.SpecError, match="inductor is 1"):
        ap.Strategy(inductor=1)


@pytest.mark.long
def test_importing_autopar_leaves_inductor_out():
    code = "import sys, autopar; sys.exit('torch._inductor.compile_fx' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def second_largest(x):
    return x.topk(2).values[:, 1:]


TIES = {
    "maximum": lambda x: x.amax(-1),
    "largest size": lambda x: torch.linalg.vector_norm(x, torch.inf, -1),
    "top k": lambda x: x * (x >= second_largest(x)),
    "hinge": lambda x: (x - second_largest(x)).relu(),
    "distance": lambda x: (x - second_largest(x)).abs(),
    "floor": lambda x: x.clamp(min=second_largest(x).detach()),
    "place": lambda x: x * x.argmax(-1, True),
}


@pytest.mark.parametrize("axis", ["dp", "tp"])
@pytest.mark.parametrize("name", TIES)
def test_a_tie_survives_code_that_rounds_another_way(name, axis, monkeypatch):
    def loss(model, x):
        return (TIES[name]((x @ model.w).double().sinh()) * 3 + 1).sin().sum()

    def rounding_its_own_way(node):
        error = 2**-45 * (-1) ** len(met) * len(met)
        if node.target is not torch.ops.aten.sinh.default:
            return exact(node)
        return lambda x: x.sinh() * (1 + met.setdefault(node, error))

    exact, met = backend.traceable, {}
    monkeypatch.setattr(backend, "traceable", rounding_its_own_way)
    model, specs = Tensors(w=torch.randn(5, 8) / 3), {"w": (None, "tp")} if axis == "tp" else None
    options = {"strategy": INDUCTOR, "tolerance": {"rtol": 1e-3, "atol": 1e-4}}
    assert_matches_one_device(model, loss, [(torch.randn(4, 5),)], ap.Mesh(**{axis: 2}), specs, **options)
    assert met


def test_each_op_that_is_compiled_with_a_range_check_has_one():
    assert indices.CHECKED.keys() == RANGE_CHECKED


def test_blocks_of_logits_share_one_compiled_body(compiles):
    def loss(model, x, y):
        return nn.functional.cross_entropy(x @ model.w, y)

    batch, options = (randn(12, 3), torch.randint(9, (12,))), {"strategy": ap.Strategy(inductor=True, logit_block=3)}
    assert_matches_one_device(Tensors(w=randn(3, 9)), loss, [batch], ap.Mesh(dp=1), **options)
    rows = {
        node.meta["val"].shape[0] for run in compiles for node in run.nodes if node.target is torch.ops.aten.exp.default
    }
    assert rows == {3}
