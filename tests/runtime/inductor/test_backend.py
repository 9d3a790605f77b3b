"""With Inductor itself."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar as ap
from autopar.ir import onednn
from autopar.runtime.inductor import backend
from tests import random_programs
from tests.replicas import assert_follows, batches, both, mlp, squares
from tests.runtime.inductor.cases import check_precision, check_strategy, train
from tests.support import EXACT, Tensors, assert_matches_one_device, parallelized, randn

INDUCTOR = ap.Strategy(inductor=True)


def test_a_small_step():
    from torch._inductor import config

    def loss(model, x):
        return (x * model.w).tanh().sum()

    # With an empty cache, probing the processor and compiling the header for vectors would take half a minute.
    with config.patch({"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}):
        assert_matches_one_device(Tensors(w=randn(3)), loss, [(randn(4, 3),)], ap.Mesh(dp=2), strategy=INDUCTOR)


@pytest.mark.long
def test_one_compile_serves_every_length(monkeypatch):
    from torch._inductor import config

    def loss(model, ids):
        scores = model.w[1:].tanh() @ F.embedding(ids, model.w)[:, 1:].flatten(0, 1).t()
        return F.cross_entropy(scores.t(), ids[:, :-1].flatten()) / ids.shape[1]

    compiled, compile_module = [], backend.inductor.compile_module
    monkeypatch.setattr(backend.inductor, "compile_module", lambda *args: compiled.append(0) or compile_module(*args))
    model, given = Tensors(w=randn(6, 3)), [(torch.randint(5, (3, length)),) for length in (7, 4, 19, 40)]
    options = {"strategy": INDUCTOR, "varying": {"batch.0": 1}}
    with config.patch({"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}):
        first = assert_matches_one_device(model, loss, given[:1], ap.Mesh(dp=1), **options)
        count, program = len(compiled), assert_matches_one_device(model, loss, given, ap.Mesh(dp=1), **options)
    assert (first.compiles, program.compiles, len(compiled)) == (1, 1, 2 * count)


def test_no_compiler_is_an_error_before_the_step():
    from torch._inductor import config

    program = parallelized(mlp(), squares, ap.Mesh(dp=2), strategy=INDUCTOR, device="cpu")
    with config.patch({"cpp.cxx": ("no-such-compiler",)}), pytest.raises(ap.LaunchError, match=r"C\+\+ compiler"):
        program.evaluate(randn(4, 3))


@pytest.mark.long
@pytest.mark.parametrize("name", ["empty shards", "zero 3", "1f1b", "zero_bubble"])
def test_a_strategy(name):
    check_strategy(name)


@pytest.mark.long
@pytest.mark.parametrize("precision", [None, "bf16", "fp16"])
def test_dropout_evaluate_and_function(precision):
    check_precision(precision)


@pytest.mark.long
def test_replicas():
    assert_follows(*both(ap.Mesh(dp=2), ap.Decentralized(), strategy={"inductor": True}), batches(2, 4))


@pytest.mark.long
@pytest.mark.parametrize("seed", range(8))
def test_a_random_program(seed):
    random_programs.check(seed, inductor=True)


@pytest.mark.long
@pytest.mark.parametrize("bad", [-1, 64])
def test_a_bad_index_raises_on_several_threads(bad):
    def loss(model, x, index):
        return (x * model.w).tanh().gather(1, index).exp().sum()

    program = parallelized(Tensors(w=randn(64)), loss, None, strategy=INDUCTOR, device="cpu")
    torch.set_num_threads(2)
    try:
        with pytest.raises(RuntimeError, match="out of bounds"):
            program.evaluate(randn(4096, 64), torch.full((4096, 64), bad))
    finally:
        torch.set_num_threads(1)


@pytest.mark.long
@pytest.mark.parametrize("weighted", [False, True])
def test_a_bad_token_or_label_raises_on_several_threads(weighted):
    def loss(model, ids, labels):
        weights = torch.arange(1, 65, dtype=torch.float64) if weighted else None
        return F.cross_entropy(F.embedding(ids, model.w, padding_idx=3).tanh(), labels, weights, label_smoothing=0.1)

    good = torch.randint(64, (4096,))
    torch.set_num_threads(2)
    try:
        batches = [(good, good.masked_fill(good < 9, -100))]
        program = assert_matches_one_device(Tensors(w=randn(64, 64)), loss, batches, ap.Mesh(dp=1), strategy=INDUCTOR)
        for bad in (good - 1, good + 1):
            for batch in [(bad, good), (good, bad)]:
                with pytest.raises(IndexError):
                    program.step(*batch)
    finally:
        torch.set_num_threads(1)


@pytest.mark.long
def test_a_target_that_is_no_probability_raises():
    def loss(model, x, target):
        return F.binary_cross_entropy((x * model.w).sigmoid(), target)

    program = parallelized(Tensors(w=randn(3)), loss, None, strategy=INDUCTOR, device="cpu")
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        program.evaluate(randn(4, 3), torch.full((4, 3), 255.0, dtype=torch.float64))


def train_on_two():
    return train(ap.Mesh(dp=2), inductor=True)


@pytest.mark.long
def test_real_ranks():
    torch.testing.assert_close(ap.launch(train_on_two, 2), [train(ap.Mesh(dp=1))] * 2, **EXACT, check_device=False)


@pytest.mark.long
def test_draws_are_the_same_and_leave_torchs_generator_alone():
    def loss(model, x):
        drawn = F.dropout(x, 0.4), torch.rand_like(x), torch.randint(-5, 1000, x.shape), torch.rand(()) * x[0]
        return (x * model.w).sum(), drawn, torch.rand_like(x, dtype=torch.bfloat16)

    found, x = [], randn(6, 3, 37)
    for each in (INDUCTOR, ap.Strategy()):
        before = torch.manual_seed(0).get_state()
        program = parallelized(Tensors(w=torch.ones(37)), loss, ap.Mesh(dp=2), strategy=each)
        found.append([program.evaluate(x)[1:] for _ in range(3)])
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.long
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_onednn_products(monkeypatch):
    monkeypatch.setattr(onednn, "_fewest_products", lambda: 2**21)
    model, batch = nn.Sequential(nn.Linear(128, 256), nn.Tanh(), nn.Linear(256, 2)), (torch.randn(256, 128),)
    assert_matches_one_device(model, squares, [batch], ap.Mesh(dp=1), tolerance={}, strategy=INDUCTOR)


@pytest.mark.long
def test_an_input_is_freed_at_its_last_use():
    inputs, alive = [randn(4, 4)], []
    first = weakref.ref(inputs[0])

    @torch.library.custom_op("autopar_tests::look_at_the_input", mutates_args=())
    def look(x: torch.Tensor) -> torch.Tensor:
        alive.append(first() is not None)
        return x.clone()

    look.register_fake(torch.empty_like)
    backend.compile_function(lambda x: (look(x @ x),), inputs)(inputs)
    assert alive == [False]
