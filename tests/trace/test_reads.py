"""Python may read what follows from the batch and from buffers. Each outcome is guarded, or becomes a symbol."""

import copy
import math
import random
import re
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import autopar as ap
from tests.support import (
    EXACT,
    Tensors,
    assert_matches_one_device,
    matmul_flops,
    never_giving_up_symbols,
    parallelized,
    randn,
    sgd,
)

DP, S = ap.Mesh(dp=2), ap.Strategy


def tagger():
    return nn.ModuleDict({"table": nn.Embedding(9, 4), "mix": nn.Linear(4, 4), "head": nn.Linear(4, 9)}).double()


def tagged(*prompts, length=6):
    ids, labels = torch.randint(9, (2, len(prompts), length))
    return ids, labels.masked_fill(torch.arange(length) < torch.tensor(prompts)[:, None], -100)


def labelled_only(model, ids, labels):
    hidden = model.mix(model.table(ids)).tanh()
    return F.cross_entropy(model.head(hidden[labels != -100]), labels[labels != -100])


def branching(model, ids, labels):
    hidden = model.mix(model.table(ids))
    if not (labels >= 0).all():
        hidden = hidden * (labels >= 0)[..., None]
    return model.head(hidden).square().mean()


def scaler():
    return Tensors(w=randn(3))


def counts(*rows):
    return [(randn(len(row), 3), torch.tensor(row)) for row in rows]


@pytest.mark.parametrize(
    ("mesh", "strategy"), [(ap.Mesh(dp=2, tp=2), S(zero=3)), (ap.Mesh(dp=2, pp=2), S(microbatches=2))]
)
def test_a_branch_compiles_once_for_each_outcome(mesh, strategy):
    batches = [tagged(0, 0, 0, 0), tagged(0, 0, 0, 2), tagged(0, 0, 0, 0), tagged(3, 1, 0, 0)]
    assert assert_matches_one_device(tagger(), branching, batches, mesh, strategy=strategy).compiles == 2


@pytest.mark.parametrize(
    ("mesh", "specs"), [(DP, {}), (ap.Mesh(dp=2, tp=2), {"head.weight": ("tp", None)}), (ap.Mesh(pp=2), {})]
)
def test_a_count_becomes_a_symbol(mesh, specs):
    batches = [tagged(1, 2, 5, 4), tagged(6, 6, 0, 3), tagged(0, 0, 0, 1), tagged(5, 5, 5, 6)]
    with never_giving_up_symbols():
        assert assert_matches_one_device(tagger(), labelled_only, batches, mesh, specs).compiles == 2


def test_counts_and_lengths_vary_together():
    batches = [tagged(1, 2, length=5), tagged(3, 0, length=7), tagged(2, 2, length=4), tagged(1, 0, length=7)]
    with never_giving_up_symbols():
        assert assert_matches_one_device(tagger(), labelled_only, batches, DP).compiles == 2


def test_a_mask_may_select_one_element_or_none():
    def loss(model, ids, labels):
        return model.head(model.table(ids)[labels >= 0]).square().sum()

    assert_matches_one_device(tagger(), loss, [tagged(1, 2), tagged(6, 5), tagged(6, 6), tagged(0, 3)], DP)


def test_the_selected_rows_are_dealt_evenly():
    def flops(mesh, rank):
        return matmul_flops(parallelized(tagger(), labelled_only, mesh, inputs=tagged(0, 0, 6, 6)), rank)

    assert flops(DP, 0) == flops(DP, 1) == flops(ap.Mesh(dp=1), 0) / 2


def test_varying_turns_symbols_for_counts_off():
    batches = [tagged(1, 2), tagged(3, 4), tagged(0, 1)]
    assert assert_matches_one_device(tagger(), labelled_only, batches, DP, varying={}).compiles == 3


@pytest.mark.parametrize(
    ("use", "compiles"),
    [
        (lambda y, n: y.sum() / n.max().item(), 2),
        (lambda y, n: y.sum() * torch.arange(n.max().item()).sum(), 2),
        (lambda y, n: y.sum() / (n.double().std().item() + 0.1), 2),
        (lambda y, n: y.sum() * (2 if n.double().std().item() > 1 / 3 else 3), 2),
        (lambda y, n: y.clamp(max=n.double().std().item()).sum(), 2),
        (lambda y, n: y.sum() * (2 if n.sum() else 3), 1),
        (lambda y, n: sum(row.sum() * each for row, each in zip(y, n.tolist())), 3),
        (lambda y, n: y.repeat_interleave(n, 0).cumsum(0).sum(), 2),
        (lambda y, n: y.masked_select(n[:, None] > 2).square().sum(), 2),
        (lambda y, n: y[torch.where(n > 2)].square().sum(), 3),
        (lambda y, n: y[n.unique(return_inverse=True)[1]].square().sum(), 2),
        (lambda y, n: y.sum() * n.bincount().square().sum(), 2),
        (lambda y, n: y.sum() * F.one_hot(n).double().mean(), 3),
        (lambda y, n: y.sum() * float(n.numpy().std()), 3),
        (lambda y, n: y.sum() * torch.equal(n, n.flip(0)), 2),
        (lambda y, n: y.sum() * torch.tensor([[n.max(), 0.1], [y.sum(), 2]]).square().sum(), 1),
        (lambda y, n: y.sum() * math.sqrt(int(n.max())), 3),
    ],
)
def test_each_way_to_read(use, compiles):
    batches = counts([2, 3, 2], [4, 5, 2], [7, 3, 6])
    program = assert_matches_one_device(scaler(), lambda m, x, n: use(x * m.w, n), batches, DP)
    assert program.compiles <= compiles


@pytest.mark.parametrize("shape", [(5, 4), (5, 1), (4,), (1, 4)])
def test_assignment_through_a_mask(shape):
    def loss(model, ids, mask, values):
        hidden = model.table(ids)
        hidden[mask] = values * model.mix.bias[: shape[-1]]
        return model.head(hidden.cumsum(1)).square().mean()

    def batch():
        return torch.randint(9, (4, 3)), (torch.randperm(12) < 5).view(4, 3), randn(*shape)

    assert assert_matches_one_device(tagger(), loss, [batch(), batch()], DP).compiles == 1


@pytest.mark.parametrize(("is_trained", "error"), [(False, RuntimeError), (True, ap.TraceError)])
def test_assigning_too_few_values_fails_as_on_one_device(is_trained, error):
    def loss(model, x, n):
        y = x * model.w
        y[n > 2] = x[:2] * (model.w if is_trained else 1)
        return y.sum()

    with pytest.raises(error, match="does not select as many"):
        parallelized(scaler(), loss, DP).value_and_grad(*counts([3, 4, 5])[0])


def test_rows_with_different_numbers_of_images_run_in_microbatches():
    """The last batch has as many images as rows, by chance."""

    def loss(model, ids, images):
        hidden = model.table(ids)
        hidden[ids == 0] = model.mix(images)
        return model.head(hidden.cumsum(1)).square().mean()

    def batch(*images):
        return torch.randint(1, 9, (4, 3)) * (torch.arange(3) >= torch.tensor(images)[:, None]), randn(sum(images), 4)

    batches = [batch(2, 2, 0, 1), batch(2, 1, 0, 1)]
    assert_matches_one_device(tagger(), loss, batches, DP, strategy=S(microbatches=2), varying={})


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(2, 3, bidirectional=True),
        lambda: nn.LSTM(2, 3, proj_size=2, bias=False),
        lambda: nn.GRU(2, 3, num_layers=2),
        lambda: nn.RNN(2, 3, nonlinearity="relu"),
    ],
)
def test_packed_sequences(make):
    def loss(model, x, lengths):
        out, last = model(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        padded, found = pad_packed_sequence(out, batch_first=True, padding_value=0.5, total_length=3)
        return padded.square().sum() + sum(each.sum() for each in last), out.data, out.batch_sizes, found

    batches = [(randn(3, 3, 2), torch.tensor(lengths)) for lengths in ([1, 2, 2], [2, 1, 2])]
    assert assert_matches_one_device(make().double(), loss, batches, DP).compiles == 1


@pytest.mark.parametrize("lengths", [[2, 0], [1, 2], [4, 1]])
def test_lengths_that_cannot_be_packed_are_refused(lengths):
    def loss(model, x, n):
        return pack_padded_sequence(x * model.w, n, batch_first=True).data.sum()

    program = parallelized(scaler(), loss, DP)
    program.evaluate(randn(2, 3), torch.tensor([2, 1]))
    with pytest.raises(ap.TraceError, match="each length must be"):
        program.evaluate(randn(2, 3), torch.tensor(lengths))


def test_an_encoder_finds_out_whether_its_buffer_is_a_causal_mask():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0, batch_first=True), 1).double()
    model.register_buffer("mask", torch.ones(3, 3, dtype=torch.bool).triu(1))
    plain, x = copy.deepcopy(model), randn(2, 3, 4)
    program = parallelized(model, lambda m, x: m(x, mask=m.mask)[..., 0].sum(), DP)
    for _ in range(2):
        torch.testing.assert_close(program.evaluate(x), plain(x, mask=plain.mask)[..., 0].sum(), **EXACT)
        program.gather()
        model.mask[0, 1] = plain.mask[0, 1] = False


def counting(model, x):
    model.steps += 1
    y = model.mix(x)
    return model.head(y * 2 if model.steps % 3 == 0 else y).sum() / model.steps.item()


def counter():
    model = tagger()
    del model["table"]
    model.register_buffer("steps", torch.tensor(1))
    return model


@pytest.mark.parametrize("mesh", [DP, ap.Mesh(pp=2)])
def test_a_counter_in_a_buffer(mesh):
    assert assert_matches_one_device(counter(), counting, [(randn(2, 4),)] * 5, mesh).compiles <= 4


def test_an_averaged_model():
    model = nn.Linear(3, 2).double()
    average, plain = torch.optim.swa_utils.AveragedModel(model), torch.optim.swa_utils.AveragedModel(model)
    params, other = {"model": model, "average": average}, copy.deepcopy(model)
    program = ap.parallelize(
        lambda x: model(x).square().sum(), None, params, mesh=DP, optimizer=sgd(model.parameters())
    )
    update = program.function(lambda: average.update_parameters(model))
    for _ in range(4):
        program.step(randn(4, 3))
        update()
        other.load_state_dict({name: program.state_dict()[f"model.{name}"] for name in ("weight", "bias")})
        plain.update_parameters(other)
    torch.testing.assert_close(program.state_dict()["average.module.weight"], plain.module.weight.detach(), **EXACT)
    assert program.compiles == 3


def test_a_buffer_is_read_after_startup():
    model, x = counter(), randn(2, 4)
    start = copy.deepcopy(model.state_dict()) | {"steps": torch.tensor(5)}
    plain = copy.deepcopy(model)
    plain.load_state_dict(start)
    program = ap.parallelize(lambda x: counting(model, x), start, model.to("meta"), mesh=DP)
    torch.testing.assert_close(program.evaluate(x), counting(plain, x), **EXACT)


def test_a_borrowed_counter_is_read_as_a_checkpoint_has_it(tmp_path):
    def make():
        calls, program = torch.tensor(0), parallelized(scaler(), lambda m, x: (x * m.w).sum(), DP)
        return program, program.function(lambda: torch.full((), calls.add_(1).item()))

    (first, count), (second, resumed) = make(), make()
    assert [count().item(), count().item()] == [1, 2]
    first.save(tmp_path / "saved")
    second.load(tmp_path / "saved")
    assert [resumed().item(), resumed().item()] == [3, 4]


def test_a_step_that_cannot_be_repeated_does_not_wait_for_startup():
    model = counter()
    program = ap.parallelize(lambda x: random.random() * counting(model, x), model.state_dict(), model, mesh=DP)
    with pytest.raises(ap.TraceError, match="startup has not loaded"):
        program.evaluate(randn(2, 4))


@pytest.mark.parametrize("loss", [branching, labelled_only])
@pytest.mark.parametrize("strategy", [S(microbatches=2, independent_microbatches=True), S(sync=ap.Decentralized())])
def test_each_part_reads_its_own_rows(loss, strategy):
    """With a learning rate of 0, replicas stay alike."""
    model = tagger()
    plain, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), lr=0)
    program = parallelized(model, loss, DP, strategy=strategy, optimizer=optimizer)
    for batch in (tagged(0, 0, 1, 3), tagged(2, 5, 0, 0), tagged(1, 1, 4, 3)):
        expected = sum(loss(plain, *part) for part in zip(*(each.chunk(2) for each in batch))) / 2
        torch.testing.assert_close(program.step(*batch), expected, **EXACT)


def test_each_replica_reads_its_own_buffer():
    def loss(model, x, n):
        before = model.seen.item()
        model.seen += n.sum()
        return (x * model.w).sum(), torch.full((1,), before)

    model = scaler()
    model.register_buffer("seen", torch.tensor(2))
    program = parallelized(model, loss, DP, strategy=S(sync=ap.Decentralized()), optimizer=sgd(model.parameters()))
    batch = counts([1, 10])[0]
    for step, between in enumerate([lambda: None, lambda: program.evaluate(*batch), program.gather, lambda: None]):
        assert program.step(*batch)[1].tolist() == [2 + step, 2 + 10 * step]
        between()


def test_verify_and_anomaly_detection_take_the_same_reads():
    program = parallelized(tagger(), labelled_only, DP)
    for batch in (tagged(1, 2), tagged(3, 4), tagged(0, 1)):
        assert program.verify(*batch)
    with pytest.warns(UserWarning, match="Anomaly"), torch.autograd.detect_anomaly():
        program.value_and_grad(*tagged(2, 2))
        rooted = parallelized(scaler(), lambda m, x, n: (x * m.w)[n > 2].sqrt().sum(), DP)
        with pytest.raises(ap.AutoparError, match="sqrt makes the step's first NaN"):
            rooted.value_and_grad(torch.tensor([[1.0] * 3, [-1.0] * 3]).double(), torch.tensor([3, 3]))


def weighted_branch(model, x):
    y = model(x)
    return y.sum() if y.sum() > 0 else y.mean()


def drawn_mask(model, x):
    y = model(x)
    return y[torch.rand(4) > 0.5].sum()


def weighted_list(model, x):
    y = model(x)
    return y.sum() * y.tolist()[0][0]


def running_mean(model, x):
    y = model(x)
    return y.sum() * model[1].running_mean[0].item()


def running_mean_of_earlier_steps(model, x):
    x = x + 1
    return model(x * model[1].running_mean[0].item()).sum()


@pytest.mark.parametrize(
    "loss", [weighted_branch, drawn_mask, weighted_list, running_mean, running_mean_of_earlier_steps]
)
def test_what_weights_or_draws_reach_is_refused_at_its_line(loss):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).double()
    with pytest.raises(ap.TraceError, match=r"trained weight|random draw") as caught:
        parallelized(model, loss, DP, inputs=(randn(4, 3),))
    assert caught.value.details["at"].endswith(f"test_reads.py:{loss.__code__.co_firstlineno + 2}")


def test_a_meta_batch_has_no_values():
    with pytest.raises(ap.TraceError, match=r"(?s)meta device.*test_reads\.py.*real batch"):
        parallelized(tagger(), branching, DP, inputs=tuple(each.to("meta") for each in tagged(1, 2)))


def test_a_read_that_fails_and_is_caught_holds_for_no_other_batch():
    def loss(model, x, n):
        try:
            most = n.bincount().max()
        except RuntimeError:
            most = 7
        return (x * model.w).sum() * most

    assert_matches_one_device(scaler(), loss, counts([-1, 2], [2, 2], [3, -1]), DP)


def test_numbers_that_are_logged_need_no_compile_for_each():
    class Record:
        def __init__(self, value):
            self.value = value

    def logged(model, log):
        def loss(x, n):
            mean = x.mean().item()
            log.total += mean
            log.seen += n.sum().item()
            log.last, log.record = {"mean": mean * 2}, Record(mean)
            log.means.append(mean)
            return {"loss": (x * model.w).sum(), "most": n.max().item()}

        return loss

    def state(log):
        return log.total, log.seen, log.last["mean"], log.record.value, *log.means

    model, logs = scaler(), [types.SimpleNamespace(total=0.0, seen=0, means=[]) for _ in range(2)]
    program, plain = ap.parallelize(logged(model, logs[0]), None, model, mesh=DP), logged(scaler(), logs[1])
    with never_giving_up_symbols():
        for batch in counts([2, 3], [4, 5], [9, 2], [6, 6]):
            assert repr(program.evaluate(*batch)["most"]) == repr(plain(*batch)["most"])
            assert list(map(type, state(logs[0]))) == list(map(type, state(logs[1])))
            assert state(logs[0]) == pytest.approx(state(logs[1]), rel=1e-12)
    assert program.compiles == 2


def test_a_running_average_in_python_stays_plain():
    def loss(model, x, n):
        model.average = 0.5 * model.average + n.sum().item()
        return (x * model.w).sum() * model.average

    model = scaler()
    model.average = 1.0
    assert_matches_one_device(model, loss, counts([2, 3], [4, 5]), DP)


def test_the_warning_about_compiles_names_the_read():
    def loss(model, x):
        return (x * model.w).sum() * math.tanh(x.mean().item())

    program, line = parallelized(scaler(), loss, ap.Mesh(dp=1)), loss.__code__.co_firstlineno + 1
    with pytest.warns(ap.AutoparWarning, match=rf"Python reads at \S*{re.escape(f'test_reads.py:{line}')}"):
        for _ in range(9):
            program.evaluate(randn(2, 3))


def test_selected_rows_run_between_a_sweep_and_the_microbatches():
    batches = [tagged(5, 4, 6, 5), tagged(1, 2, 0, 3)]
    assert_matches_one_device(tagger(), labelled_only, batches, DP, strategy=S(microbatches=2))


def test_what_follows_from_a_length_needs_no_compile_for_each():
    def loss(model, x):
        return (x * model.w).sum() / torch.arange(x.shape[1]).max().item()

    with never_giving_up_symbols():
        program = assert_matches_one_device(scaler(), loss, [(randn(2, n, 3),) for n in (4, 5, 9, 7)], DP)
    assert program.compiles == 2
