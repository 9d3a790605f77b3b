"""The axis `cp`: which dims it cuts, in which order, and what it combines with."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar as ap
from autopar import planner
from autopar.ir.kernels import own
from autopar.ir.records import placed
from autopar.layout import Owners
from autopar.rank.owners import held_ranges
from examples.gpt import GPT, next_token_loss
from tests.support import (
    EXACT,
    Tensors,
    assert_matches_one_device,
    collective_counts,
    matmul_flops,
    never_giving_up_symbols,
    parallelized,
    randn,
    sgd,
)

S, CP = ap.Strategy, ap.Mesh(cp=2)


def tiny(context=32):
    shapes = {"tokens": (11, 8), "positions": (context, 8), "qkv": (8, 24), "head": (8, 11)}
    return Tensors(**{name: randn(*shape) / 2 for name, shape in shapes.items()})


def attended(model, x, memory=None, causal=True):
    def heads(source, at):
        return (source @ model.qkv[:, 8 * at : 8 * at + 8]).unflatten(-1, (2, 4)).transpose(1, 2)

    memory = x if memory is None else memory
    mixed = F.scaled_dot_product_attention(heads(x, 0), heads(memory, 1), heads(memory, 2), is_causal=causal)
    return x + mixed.transpose(1, 2).flatten(2)


def logits(model, ids):
    return attended(model, F.embedding(ids, model.tokens) + model.positions[: ids.shape[1]]) @ model.head


def entropy(scores, labels):
    return F.cross_entropy(scores.flatten(0, 1), labels.flatten())


def labelled(model, ids, labels):
    return entropy(logits(model, ids), labels)


def shifted_ids(model, ids, _):
    targets = ids[:, 1:]
    return entropy(logits(model, ids[:, :-1]), targets)


def shifted_logits(model, ids, labels):
    targets = labels[:, 1:]
    return entropy(logits(model, ids)[:, :-1], targets)


def padded_labels(model, ids, labels):
    return entropy(logits(model, ids), F.pad(labels, (0, 1), value=-100)[:, 1:])


def text(rows, length):
    return torch.randint(11, (rows, length)), torch.randint(11, (rows, length))


def plan_of(program):
    return program._engine.compiler.cache.entries[0].plans.copy().popitem()[1].graph


def moved_floats(program):
    """The kinds of the collectives on `cp` that move activations."""
    nodes = [node for node in program.graph(0).graph.nodes if "collective" in node.meta]
    on_cp = [node for node in nodes if "cp" in node.meta["collective"].axes and node.meta["val"].is_floating_point()]
    return sorted(kind for node in on_cp if (kind := node.meta["collective"].kind) != "all_reduce")


def causal_work(owners, ranks):
    """Of the busiest rank, as a multiple of the mean."""
    work = [sum(at + 1 for held in held_ranges(owners.size, [(owners, rank)]) for at in held) for rank in range(ranks)]
    return max(work) * ranks / sum(work)


def test_a_zigzag_deals_the_same_counts_there_and_back():
    assert [owner for owner, _ in Owners.deal(8, [4], 0)[0].runs] == [0, 1, 2, 3, 2, 1, 0]
    for ranks in range(1, 6):
        for length in range(40):
            (zigzag,), (plain,) = Owners.deal(length, [ranks], 0), Owners.deal(length, [ranks])
            assert [*map(zigzag.count, range(ranks))] == [*map(plain.count, range(ranks))]
    assert max(causal_work(Owners.deal(length, [4], 0)[0], 4) for length in range(64, 200)) < 1.1
    assert causal_work(Owners.deal(64, [4])[0], 4) > 1.7


@pytest.mark.parametrize("loss", [labelled, shifted_ids, shifted_logits, padded_labels])
def test_no_activation_moves_but_keys_and_values_and_causal_work_is_even(loss):
    program = assert_matches_one_device(tiny(67), loss, [text(3, 67)], ap.Mesh(dp=2, cp=4))
    assert program.spec("batch.0") == program.spec("batch.1") == ("dp", "cp")
    assert program.spec("positions") == (None, None)
    assert moved_floats(program) == [*["all_gather"] * 3, *["reduce_scatter"] * 2]  # One is the positions' gradient.
    (attention,) = plan_of(program).calls(own.attention.default)
    assert causal_work(placed(attention).needs[0][1].owners, 4) < 1.1


@pytest.mark.parametrize("length", [2, 5])
def test_rows_too_short_for_a_zigzag(length):
    assert_matches_one_device(tiny(), shifted_logits, [text(2, length)], ap.Mesh(cp=3))


@pytest.mark.parametrize(
    "loss", [shifted_ids, *(pytest.param(each, marks=pytest.mark.long) for each in (padded_labels, shifted_logits))]
)
def test_one_compile_serves_all_lengths(loss):
    batches = [text(rows, length) for rows, length in [(4, 17), (5, 24), (4, 14), (6, 31)]]
    with never_giving_up_symbols():
        program = assert_matches_one_device(tiny(), loss, batches, ap.Mesh(dp=2, cp=3), varying={"batch.*": (0, 1)})
    assert program.compiles == 1
    sizes = program._engine.compiler.cache.entries[0].template.sizes
    assert not any(sizes.rank_guards.broken_by((4, length)) for length in range(14, 32))


def test_the_sequence_is_what_attention_runs_along():
    def loss(model, source, target, places, weights, features):
        memory = attended(model, source.transpose(1, 2), causal=False)
        x = attended(model, F.embedding(target, model.tokens) * places.sum(0)[..., None].cos())
        return (attended(model, x, memory, causal=False).sum((1, 2)) * weights).sum() + (features @ model.head).sum()

    batch = randn(4, 8, 9), text(4, 6)[0], randn(3, 4, 6), randn(4), randn(4, 8)
    program = assert_matches_one_device(tiny(), loss, [batch], CP)
    specs = [program.spec(f"batch.{at}") for at in range(5)]
    assert specs == [(None, None, "cp"), (None, "cp"), (None, None, "cp"), (None,), (None, None)]


def test_an_images_patches_are_cut_after_its_convolution():
    def loss(model, images):
        return attended(model, F.conv2d(images, model.patch, stride=2).flatten(2).mT, causal=False).sin().sum()

    model = Tensors(patch=randn(8, 3, 2, 2), qkv=randn(8, 24) / 4)
    program = assert_matches_one_device(model, loss, [(randn(2, 3, 8, 8),)], CP)
    assert program.spec("batch.0") == (None,) * 4
    whole = parallelized(model, loss, ap.Mesh(dp=1), inputs=(randn(2, 3, 8, 8),))
    assert 2 * matmul_flops(program, 0) == matmul_flops(whole, 0)


def test_without_attention_it_is_dim_1_unless_that_holds_features():
    def loss(model, x, y):
        return F.mse_loss(model(x), y)

    model = nn.Linear(4, 6).double()
    program = assert_matches_one_device(model, loss, [(randn(2, 5, 4), randn(2, 5, 6))], CP)
    assert program.spec("batch.0") == program.spec("batch.1") == (None, "cp", None)
    with pytest.warns(ap.AutoparWarning, match='(?s)nothing is cut on the axis "cp".*which dim of the batch'):
        parallelized(model, loss, CP, inputs=(randn(2, 4), randn(2, 6)))


def test_specs_keep_their_meaning():
    program = assert_matches_one_device(tiny(), labelled, [text(4, 6)], CP, {"batch.0": ("cp", None)})
    assert program.spec("batch.1") == ("cp", None)
    assert set(collective_counts(program, "cp")) == {"all_reduce"}
    with pytest.warns(ap.AutoparWarning, match="nothing is cut"):
        parallelized(tiny(), labelled, CP, {"batch.*": (None, None)}, inputs=text(4, 6))


def test_a_mark_cuts_the_zigzag_again_on_tp():
    mesh = ap.Mesh(cp=2, tp=2)

    def loss(model, ids, labels):
        x = ap.shard_tensor(F.embedding(ids, model.tokens), mesh, (None, ("cp", "tp"), None))
        return entropy(attended(model, x) @ model.head, labels)

    program = assert_matches_one_device(tiny(), loss, [text(2, 13)], mesh, {"qkv": (None, "tp")})
    assert "all_to_all" not in collective_counts(program, "cp")


@pytest.mark.parametrize(
    ("mesh", "strategy", "sharers"),
    [
        (ap.Mesh(dp=2, cp=2), S(zero=1), 4),
        (ap.Mesh(cp=3, dp=2), S(zero=2, microbatches=2), 6),
        (ap.Mesh(dp=2, cp=2), S(zero=3), 4),
        (ap.Mesh(cp=2), S(zero=3), 2),
        (ap.Mesh(dp=4, cp=2), S(zero=3, zero_group=2), 4),
        pytest.param(ap.Mesh(cp=2, dp=4), S(zero=1, zero_group=2), 4, marks=pytest.mark.long),
        pytest.param(ap.Mesh(pp=2, dp=2, cp=2), S(zero=1, microbatches=2), 4, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_zero_shards_over_both_axes_in_one_collective(mesh, strategy, sharers):
    def loss(model, x):
        return ((x @ model.up).tanh() @ model.down).square().mean()

    model, batch = Tensors(up=randn(12, 7), down=randn(7, 5)), (randn(8, 6, 12),)
    program = assert_matches_one_device(model, loss, [batch], mesh, strategy=strategy, clip_norm=0.5)
    axes = tuple(name for name in mesh.names if name != "pp")
    assert {each.axes for each in program.collectives(0) if each.kind in ("all_gather", "reduce_scatter")} == {axes}
    assert program.local_shape("up", 0) == (12 // sharers if strategy.zero == 3 else 12, 7)
    assert "cp" in program.explain() and program.estimate().peak_bytes


def test_zero_takes_the_axis_that_a_spec_leaves_free():
    specs, mesh = {"tokens": ("dp", None), "qkv": (None, "tp")}, ap.Mesh(dp=2, cp=2, tp=2)
    program = assert_matches_one_device(tiny(6), labelled, [text(2, 6)], mesh, specs, strategy=S(zero=3))
    assert (program.local_shape("tokens", 0), program.local_shape("qkv", 0)) == ((3, 8), (2, 12))


@pytest.mark.parametrize("strategy", [S(microbatches=2, independent_microbatches=True), S(recompute="cheap")], ids=str)
def test_other_strategies_keep_the_cut(strategy):
    program = assert_matches_one_device(tiny(), shifted_ids, [text(4, 9)], ap.Mesh(dp=2, cp=2), strategy=strategy)
    assert program.spec("batch.0") == ("dp", "cp")


def test_a_replica_cuts_its_own_rows():
    ids, labels = text(1, 9)  # Equal rows make the replicas' step one device's.
    plain, strategy = tiny(), S(sync=ap.Decentralized())
    model = copy.deepcopy(plain)
    program = parallelized(model, labelled, ap.Mesh(dp=2, cp=2), strategy=strategy, optimizer=sgd(model.parameters()))
    program.step(ids.expand(2, -1), labels.expand(2, -1))
    labelled(plain, ids, labels).backward()
    sgd(plain.parameters()).step()
    torch.testing.assert_close(program.state_dict(), dict(plain.state_dict()), **EXACT)
    assert collective_counts(program, "cp")["reduce_scatter"] == 2


def test_the_planner_keeps_the_sequence_on_cp():
    program = assert_matches_one_device(tiny(), labelled, [text(2, 9)], ap.Mesh(cp=2, tp=2), strategy=S(auto=True))
    assert "cp" in program.spec("batch.0")[1]


def test_the_planner_tries_cp_only_for_few_or_long_rows(monkeypatch):
    def sizes(rows, length, **options):
        meshes = []

        def search(step, strategy, found, build):
            meshes.extend(dict(zip(each.names, each.shape)) for each in found if "tp" not in each.names)
            return []

        monkeypatch.setattr(planner, "search_meshes", search)
        model, batch = tiny(length), text(rows, length)
        ap.plan(lambda *batch: labelled(model, *batch), model, inputs=batch, world_size=4, **options)
        return [each.get("cp", 1) for each in meshes if "pp" not in each]

    assert (sizes(4, 512), sizes(1, 8), sizes(2, 64), sizes(1, 512)) == ([1], [1], [1, 2], [4])
    assert max(sizes(4, 4096, memory_limit="2MiB")) > 1


@pytest.mark.long
def test_a_plan_for_one_long_row_cuts_it():
    with torch.device("meta"):
        model, ids = GPT(vocabulary=1000, width=64, layers=2, context=32768), torch.zeros(1, 32768, dtype=torch.int64)
    best = ap.plan(lambda x, y: next_token_loss(model, x, y), model, inputs=(ids, ids.clone()), world_size=8)[0]
    assert "cp" in best.mesh.names


def test_a_checkpoint_moves_between_meshes_with_and_without_cp(tmp_path):
    plain, batch = tiny(), text(2, 9)
    start, optimizer = copy.deepcopy(plain), sgd(plain.parameters())
    for step, (mesh, zero) in enumerate([(ap.Mesh(dp=2, cp=2), 3), (ap.Mesh(dp=2), 1), (ap.Mesh(cp=3), 2)]):
        model = copy.deepcopy(start)
        options = {"optimizer": sgd(model.parameters()), "strategy": S(zero=zero), "inputs": batch}
        program = parallelized(model, labelled, mesh, **options)
        if step:
            program.load(tmp_path / str(step - 1))
        program.step(*batch)
        program.save(tmp_path / str(step))
        optimizer.zero_grad()
        labelled(plain, *batch).backward()
        optimizer.step()
    torch.testing.assert_close(program.state_dict(), dict(plain.state_dict()), **EXACT)


@pytest.mark.parametrize(("mesh", "zero"), [(CP, 0), (ap.Mesh(dp=2, cp=2), 1)], ids=str)
def test_accumulated_gradients_are_reduced_once(mesh, zero):
    plain = tiny(9)  # The whole table is used, so its gradient is no partial sum on cp.
    model = copy.deepcopy(plain)
    program = parallelized(model, labelled, mesh, strategy=S(zero=zero))
    runs = [(lambda *batch: labelled(plain, *batch), sgd(plain.parameters())), (program, sgd(model.parameters()))]
    for batches in ([text(2, 9) for _ in range(2)] for _ in range(2)):
        for function, optimizer in runs:
            for batch in batches:
                function(*batch).backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(program.state_dict(), dict(plain.state_dict()), **EXACT)
    plans = program._engine.compiler.cache.entries[0].plans.values()
    assert max(len(plan.graph.deferred) for plan in plans) >= 3


def test_the_reports_and_verify_know_a_collective_on_both_axes(tmp_path):
    batch, strategy = text(4, 9), S(zero=3, zero_group=2)
    program = parallelized(tiny(), labelled, ap.Mesh(dp=4, cp=2), strategy=strategy, inputs=batch)
    assert '("dp", "cp")' in program.explain()
    program.report(tmp_path / "plan.html")
    assert "all_gather@dp[within 2],cp" in (tmp_path / "plan.html").read_text()
    assert program.verify(*batch)
