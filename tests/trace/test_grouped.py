import pytest
import torch
import torch.nn.functional as F

import autopar as ap
from autopar.ir.kernels import ROUTED
from autopar.ir.nodes import operands
from tests.models.families import text_batch, text_loss
from tests.models.zoo import ZOO
from tests.passes.experts.styles import FLOAT32, assert_is_routed, recognized
from tests.support import Tensors, assert_matches_one_device, collective_counts, parallelized

MESH = ap.Mesh(dp=2, tp=2)


def ends(*groupings):
    return [torch.tensor(each, dtype=torch.int32) for each in groupings]


@pytest.mark.parametrize("spec", [("tp", None, None), (None, "tp", None), (None, None, "tp")])
def test_any_grouping_of_rows_that_come_sorted(spec):
    def loss(model, x, ends):
        return F.grouped_mm(x + model.shift, model.w, offs=ends).sin().mean()

    batches = [(torch.randn(7, 4), each) for each in ends([2, 4, 7], [0, 0, 7], [7, 7, 7], [1, 2, 7], [4, 4, 7])]
    model = Tensors(w=torch.randn(3, 4, 8), shift=torch.randn(7, 4))
    program = assert_matches_one_device(model, loss, batches, MESH, {"w": spec}, tolerance=FLOAT32)
    assert program.fallbacks() == []
    assert len({operands(node)[-1] for node in recognized(program).fx.nodes if node.target in ROUTED}) == 1


def test_rows_past_the_last_group_are_never_read():
    def loss(model, x, ends):
        return F.grouped_mm(x, model.w, offs=ends)[:5].sin().mean()

    batch = torch.randn(7, 4).index_fill(0, torch.tensor([5, 6]), torch.nan), *ends([2, 2, 5])
    assert_matches_one_device(Tensors(w=torch.randn(3, 4, 8)), loss, [batch], ap.Mesh(dp=2), tolerance=FLOAT32)


@pytest.mark.parametrize(("a", "b"), [((4, 8), (8, 12)), ((3, 4, 8), (8, 8)), ((3, 4, 8), (3, 8, 12))], ids=str)
def test_the_other_forms(a, b):
    def loss(model, x):
        offs = None if len(a) == len(b) == 3 else ends([4, 4, 8])[0]
        return (torch._grouped_mm(model.a, model.b, offs).sin() * x.sum()).mean()

    model = Tensors(a=torch.randn(a), b=torch.randn(b))
    assert_matches_one_device(model, loss, [(torch.randn(4),)], ap.Mesh(dp=2), tolerance=FLOAT32)


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (lambda x, w, offs: F.grouped_mm(x, w), "offs unless both have 3"),
        (lambda x, w, offs: F.grouped_mm(x, w, offs=offs.long()), "int32"),
        (lambda x, w, offs: F.grouped_mm(x, w, offs=offs[1:]), "one element for each group"),
        (lambda x, w, offs: F.grouped_mm(x.bfloat16(), w, offs=offs), "one dtype"),
        (lambda x, w, offs: F.grouped_mm(x, w.mT, offs=offs), r"cannot multiply \[7, 4\] by \[3, 8, 4\]"),
    ],
)
def test_what_torch_refuses_is_refused(call, problem):
    model, x, (offs,) = Tensors(w=torch.randn(3, 4, 8)), torch.randn(7, 4), ends([2, 4, 7])
    with pytest.raises(RuntimeError):
        call(x, model.w, offs)
    with pytest.raises(ap.TraceError, match=problem):
        parallelized(model, lambda model, x, offs: call(x, model.w, offs).sum(), ap.Mesh(dp=2)).compile(x, offs)


def test_a_mixture_of_experts_as_it_comes():
    model, specs = ZOO["Mixtral"].make(1), ZOO["Mixtral"].specs
    program = assert_matches_one_device(model, text_loss, [text_batch()], MESH, specs, tolerance=FLOAT32)
    assert collective_counts(program, "tp") == {"all_reduce": 4}
    assert set(collective_counts(program, "dp")) == {"all_reduce"}
    assert_is_routed(program, but=["embedding", "index", "cumsum"])
