import pytest
import torch
import torch.nn.functional as F

import autopar as ap
from tests.support import Tensors, assert_matches_one_device, collective_counts, parallelized, randn

COUNTS = {
    "bincount": lambda ids, w: ids.bincount(minlength=4),
    "weights": lambda ids, w: torch.bincount(ids.int(), w, 6)[:4],
    "checked": lambda ids, w: (3 - ids).bincount(minlength=4),
    "histc": lambda ids, w: ids.double().histc(4, 0, 3),
    "one_hot": lambda ids, w: F.one_hot(ids, 4).sum(0),
    "scatter_add": lambda ids, w: ids.new_zeros(4).scatter_add_(0, ids, torch.ones_like(ids)),
}


def router():
    model = Tensors(w=randn(3, 3), v=randn(3, 4))
    model.register_buffer("offset", torch.zeros(4, dtype=torch.float64))
    return model


def balanced_by(count):
    def loss(model, x):
        scores = ((x @ model.w).tanh() @ model.v).sigmoid()
        chosen = (scores + model.offset).topk(2, -1).indices
        gates = scores.gather(1, chosen)
        with torch.no_grad():
            load = count(chosen.flatten(), gates.flatten()).double()
            model.offset += 0.1 * (load.mean() - load)
        return gates.square().mean()

    return loss


@pytest.mark.parametrize("count", COUNTS)
def test_a_bias_follows_the_counts_of_the_whole_batch(count):
    batches, strategy = [(randn(7, 3),)] * 2, ap.Strategy(microbatches=2)
    program = assert_matches_one_device(
        router(), balanced_by(COUNTS[count]), batches, ap.Mesh(dp=2, pp=2), strategy=strategy
    )
    assert set(collective_counts(program, "dp", 1)) == {"all_reduce"}
    assert ("assert_async" in program.graph(1).code) == (count == "checked")


def test_counts_of_a_changing_number_of_rows():
    batches = [(randn(rows, 3),) for rows in (7, 5, 9, 1)]
    assert_matches_one_device(router(), balanced_by(COUNTS["checked"]), batches, ap.Mesh(dp=2))


@pytest.mark.parametrize("shift", [1, -1])
def test_an_id_outside_minlength_is_an_error_and_changes_nothing(shift):
    model = router()
    loss = balanced_by(lambda ids, w: (ids + 3 * shift).bincount(minlength=4))
    program = parallelized(model, loss, ap.Mesh(dp=2), optimizer=torch.optim.SGD(model.parameters(), lr=0.1))
    with pytest.raises(ap.TraceError, match=r"(?s)bincount at .*test_counts\.py.*not below its minlength.*above every"):
        program.step(randn(8, 3))
    assert not program.state_dict()["offset"].any()


def test_ids_of_the_batch_may_pass_minlength_with_weights_from_the_model():
    def loss(model, x, ids):
        y = (x @ model.w).sum(1)
        return y.sum() * ids.bincount(y.detach(), minlength=2).square().mean()

    batches = [(randn(4, 3), torch.tensor(ids)) for ids in ([0, 1, 1, 0], [4, 0, 4, 2])]
    assert_matches_one_device(Tensors(w=randn(3, 3)), loss, batches, ap.Mesh(dp=2))


def test_without_minlength_the_shape_is_not_static():
    with pytest.raises(ap.TraceError, match=r"(?s)shape of bincount.*pass a minlength"):
        parallelized(router(), balanced_by(lambda ids, w: ids.bincount()), ap.Mesh(dp=2)).compile(randn(4, 3))
