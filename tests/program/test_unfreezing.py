"""A program keeps alive only what its step needs: not what it once trained or read, nor an earlier program."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import autopar as ap
from autopar.runtime.allocator import no_garbage_collection
from tests.support import EXACT, parallelized, randn, sgd


def bucket_sizes_while_training(counts, width=8):
    """Each step trains so many of the last layers."""
    torch.manual_seed(0)
    plain = nn.Sequential(*(nn.Linear(width, width) for _ in range(4))).double()
    model, plain_optimizer, sizes = copy.deepcopy(plain), sgd(plain.parameters()), []
    options = {"mesh": ap.Mesh(dp=2), "optimizer": sgd(model.parameters())}
    program = ap.parallelize(lambda x: model(x).sin().mean(), None, model, **options)
    for count in counts:
        for each in (plain, model):
            each.requires_grad_(False)[-count:].requires_grad_(True)
        plain_optimizer.zero_grad()
        (expected := plain(x := randn(4, width)).sin().mean()).backward()
        plain_optimizer.step()
        torch.testing.assert_close(program.step(x), expected.detach(), **EXACT)
        sizes.append(sum(map(len, program._engine.connected().comms[0]._buckets.values())))
    return sizes


def test_gradual_unfreezing_keeps_one_set_of_buckets():
    assert bucket_sizes_while_training([1, 2, 3, 4])[-1] == bucket_sizes_while_training([4])[0] > 0


def test_weights_that_come_round_again_keep_theirs():
    sizes = bucket_sizes_while_training([1, 2] * 3)
    assert sizes[-2] == sizes[-1] == sizes[0] + sizes[1]


@pytest.mark.long
def test_in_shared_memory():
    sizes = ap.launch(bucket_sizes_while_training, 2, ([1, 2, 1, 2, 3, 1], 256))[0]
    assert sizes[3] == sizes[0] + sizes[1]


def alive(references):
    gc.collect()
    return sum(each() is not None for each in references)


def test_gradual_unfreezing_keeps_only_the_latest_graphs():
    model, graphs = nn.Sequential(*(nn.Linear(2, 2) for _ in range(6))).double(), []
    program = parallelized(model, lambda m, x: m(x).sum(), ap.Mesh(dp=2), optimizer=sgd(model.parameters()))
    for count in range(1, 7):
        model.requires_grad_(False)[-count:].requires_grad_(True)
        program.step(randn(4, 2))
        graphs.append(weakref.ref(program._plan("graph").graph.fx))
    assert alive(graphs) == 3


def test_a_sweep_frees_each_model_without_a_full_collection():
    script, weights = {}, []
    exec("def loss(x): return model(x).sum()", script)
    with no_garbage_collection():
        for _ in range(3):
            script["model"] = model = nn.Linear(2, 2).double()
            script["program"] = ap.parallelize(script["loss"], None, model, optimizer=sgd(model.parameters()))
            script["program"].step(randn(4, 2))
            gc.collect(0)  # Python soon takes what the trace left. A full collection may be many models away.
            weights.append(weakref.ref(model.weight))
        assert [each() is None for each in weights] == [True, True, False]


def test_a_teacher_or_a_function_that_was_replaced_is_freed():
    model, script, replaced, x = nn.Linear(2, 2).double(), {}, [], randn(4, 2)
    program = ap.parallelize(lambda x: script["teacher"](x).sum() + 0 * model(x).sum(), None, model, mesh=ap.Mesh(dp=2))
    for _ in range(3):
        script["teacher"], table = nn.Linear(2, 2).double().requires_grad_(False), randn(2)
        replaced += [weakref.ref(script["teacher"].weight), weakref.ref(table)]
        for rows in (x, x[:2]):
            torch.testing.assert_close(program.value_and_grad(rows)[0], script["teacher"](rows).sum(), **EXACT)
        torch.testing.assert_close(program.function(lambda x, table=table: x * table)(x), x * table, **EXACT)
    assert alive(replaced[:-2]) == 0


def test_tensors_that_come_round_again_keep_their_traces_and_do_not_warn(recwarn):
    model, tables, script, x = nn.Linear(2, 2).double(), list(randn(6, 2).clone()), {}, randn(4, 2)
    program = ap.parallelize(lambda x: (x * script["table"]).sum(), None, model, mesh=ap.Mesh(dp=2))
    for script["table"] in tables * 4:
        torch.testing.assert_close(program.evaluate(x), (x * script["table"]).sum(), **EXACT)
    assert program._engine.compiler.compiles == 2 * len(tables)
    assert not [each for each in recwarn if each.category is ap.AutoparWarning]
