"""A GPU's attention kernels, played by the CPU's in the shapes and strides that torch's meta kernels give."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import TorchDispatchMode

from autopar.rank.kernels import attending, fused
from autopar.torch_private import arguments, flat_arguments
from tests.support import EXACT, randn

BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "products": SDPBackend.MATH,
}
SCALE = 0.3


class Gpu(TorchDispatchMode):
    """Also checks what the kernels' C++ checks or assumes."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name, kwargs = op.__name__.removesuffix(".default"), kwargs or {}
        self.calls.append(name)
        if not name.startswith("_scaled_dot_product"):
            return op(*args, **kwargs)
        given = dict(zip((argument.name for argument in arguments(op)), flat_arguments(op, args, kwargs)))
        made = op(*(on_meta(arg) for arg in args), **kwargs)
        q, k, v, mask = (given.get(key) for key in ("query", "key", "value", "attn_bias"))
        for x in (q, k, v, *filter(torch.is_tensor, [mask] * ("efficient" in name))):
            assert x.stride(-1) == 1 and not any(n * x.itemsize % 16 for n in (*x.stride()[:3], x.storage_offset()))
        assert q.shape[3] * q.itemsize % 16 == 0 and given["dropout_p"] == 0
        assert mask is None or (mask.stride(-1) == 1 and not ("cudnn" in name and mask.isinf().any()))
        if "efficient" in name:
            assert k.shape[1] == q.shape[1] and (mask is None or mask.shape == (*q.shape[:3], k.shape[2]))
        options = mask, given["is_causal"], given["scale"]
        out, lse = fused.cpu_forward(q, k, v, *options)
        if not name.endswith("backward"):
            self.lse = torch.full(made[1].shape, torch.inf, dtype=lse.dtype)
            self.lse.flatten(2)[..., : q.shape[2]] = lse
            return filled(made[0], out), self.lse, *made[2:]
        grad, out, saved = args[0], given["out"], given["logsumexp"]
        assert grad.transpose(1, 2).is_contiguous() and out.transpose(1, 2).is_contiguous()
        assert saved.is_contiguous() and saved.equal(self.lse)
        assert given.get("cum_seq_q") is None and given.get("max_k", k.shape[2]) == k.shape[2]
        grads = fused.cpu_backward(grad, q, k, v, mask, out, lse, *options[1:])
        return *map(filled, made, grads), *made[3:]


def on_meta(x):
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") if torch.is_tensor(x) else x


def filled(like, values):
    assert like.shape == values.shape
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype).copy_(values)


def both_ways(grad, q, k, v, mask=None, causal=False):
    out, lse = attending.attend_on_gpu(q, k, v, mask, causal, SCALE)
    return out, *attending.attend_backward_on_gpu(grad, q, k, v, mask, out, lse, causal, SCALE)


def expected(grad, q, k, v, mask=None, causal=False):
    q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
    future = torch.full((q.shape[2], k.shape[2]), -torch.inf, dtype=q.dtype).triu(1) if causal else 0
    mask = (q.new_zeros(1, 1, 1, 1) if mask is None else mask) + future
    out = F.scaled_dot_product_attention(q, k, v, mask, scale=SCALE, enable_gqa=True)
    return out, *torch.autograd.grad(out, (q, k, v), grad)


def projected(heads, length=5, size=4, dtype=torch.float64):
    return randn(2, length, heads, size).to(dtype).transpose(1, 2)


def hiding(*shape):
    mask = randn(*shape)
    mask[0, ..., 1:2] = -torch.inf
    return mask


CASES = {
    "plain": lambda: (projected(4), projected(4), projected(4, 7), projected(4, 7)),
    "causal groups": lambda: (projected(4), projected(4), projected(2), projected(2), None, True),
    "32 queries": lambda: (projected(2, 32), projected(2, 32), projected(1), projected(1)),
    "odd heads": lambda: (*(projected(heads, size=3) for heads in (4, 4, 2, 2)), None, True),
    "contiguous": lambda: tuple(randn(2, 4, 5, 4) for _ in range(4)),
    "unaligned": lambda: (randn(1).expand(2, 4, 5, 4), *(randn(2, 4, 5, 5)[..., 1:] for _ in range(3))),
    "transposed": lambda: (*(randn(2, 4, 4, 5).mT for _ in range(3)), randn(1, 1, 5, 4).expand(2, 4, 5, 4)),
    "mask": lambda: (projected(4), projected(4), projected(2), projected(2), hiding(2, 4, 5, 5)),
    "mask of keys": lambda: (projected(4), projected(4), projected(4, 8), projected(4, 8), hiding(2, 1, 1, 8)),
    "mask of rows": lambda: (*(projected(4) for _ in range(4)), randn(1, 1, 5, 1)),
    "mask and causal": lambda: (*(projected(4) for _ in range(4)), hiding(2, 1, 5, 5).mT.contiguous().mT, True),
}


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    def choose(q, k, mask, causal):
        return BACKENDS["efficient" if request.param == "flash" and mask is not None else request.param]

    monkeypatch.setattr(fused, "attention_backend", choose)
    return request.param


@pytest.mark.parametrize("case", CASES)
def test_every_pair_matches_torch(backend, case):
    given = CASES[case]()
    with Gpu():
        made = both_ways(*given)
    torch.testing.assert_close(made, expected(*given), **EXACT)


@pytest.mark.parametrize("backend", ["cudnn", "flash", "efficient"], indirect=True)
def test_forward_runs_once_and_nothing_is_copied(backend):
    kv_heads = 4 if backend == "efficient" else 2
    q, k, v = randn(2, 32, 4 + 2 * kv_heads, 4).transpose(1, 2).split([4, kv_heads, kv_heads], 1)
    grad = projected(4, 32)
    with Gpu() as gpu:
        out = both_ways(grad, q, k, v, None, True)[0]
    free = {"view", "transpose.int", "unsqueeze", "slice.Tensor", "alias", "new_empty"}
    kernel = f"_scaled_dot_product_{backend}_attention"
    assert [name for name in gpu.calls if name not in free] == [kernel, f"{kernel}_backward"]
    assert out.transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("case", ["causal groups", "odd heads", "mask"])
def test_every_pair_can_be_traced_on_fake_tensors(backend, case):
    given = CASES[case]()
    tensors = [x.bfloat16() for x in given if torch.is_tensor(x)]
    graph = make_fx(lambda *x: both_ways(*x, *given[len(x) :]), tracing_mode="fake")(*tensors).graph
    types = [(node.meta["val"].shape, node.meta["val"].dtype) for node in graph.output_node().args[0]]
    assert types == [(x.shape, x.dtype) for x in tensors[:4]]
    assert sum("_scaled_dot" in str(node.target) for node in graph.nodes) == (0 if backend == "products" else 2)


def test_a_float32_mask_is_not_rounded_to_the_queries(backend):
    given = [*(projected(2, dtype=torch.bfloat16) for _ in range(4)), torch.randn(2, 1, 5, 5) + 1000]
    with Gpu():
        made = both_ways(*given)
    wanted = [x.bfloat16() for x in expected(*(x.float() for x in given))]
    torch.testing.assert_close(list(made), wanted, rtol=0.02, atol=0.01)


@pytest.mark.parametrize("backend", ["efficient", "products"], indirect=True)
def test_a_query_that_sees_no_key_gives_zeros(backend):
    given = CASES["mask"]()
    given[4][0, 0, 0] = -torch.inf
    with Gpu():
        made = both_ways(*given)
    torch.testing.assert_close(made, expected(*given), **EXACT)
    assert not made[0][0, 0, 0].any()


def test_torch_is_asked_with_real_tensors_and_again_when_its_settings_change(monkeypatch):
    asked, empty = [], torch.empty

    def choose(q, k, v, mask, rate, causal):
        asked.append((type(q), q.requires_grad, mask.requires_grad, q.shape, k.shape, mask.shape, mask.stride(-1)))
        return int(SDPBackend.FLASH_ATTENTION if torch.backends.cuda.flash_sdp_enabled() else SDPBackend.MATH)

    with torch._subclasses.FakeTensorMode() as fake:
        q, k, mask = (torch.empty(shape, device="cuda") for shape in ((2, 4, 5, 8), (2, 2, 7, 8), (2, 1, 5, 1)))
    monkeypatch.setattr(torch, "_fused_sdp_choice", choose)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "empty", lambda *size, device, **options: empty(*size, **options))
    monkeypatch.setattr(fused, "_attention_backend", fused._attention_backend.__wrapped__)
    with fake, torch.no_grad():
        assert fused.attention_backend(q, k, mask, False) == SDPBackend.FLASH_ATTENTION
        with torch.nn.attention.sdpa_kernel(SDPBackend.MATH):
            assert fused.attention_backend(q, k, mask, False) == SDPBackend.MATH
    assert asked == [(torch.Tensor, True, False, (2, 4, 5, 8), (2, 4, 7, 8), (2, 1, 5, 7), 1)] * 2
