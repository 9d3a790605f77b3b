"""The GPU's hash kernels are plain C++, so the host's compiler can show that they draw the same bits."""

import ctypes
import functools
import shutil
import subprocess

import pytest
import torch

from autopar.rank import kernels
from autopar.rank.kernels import fused, hashes


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_the_gpu_kernels_draw_the_same_bits(monkeypatch, tmp_path):
    @functools.cache
    def compiled(source, dtype, count):
        name, kind = parse(source).kernel_name, {torch.int32: "int", torch.int64: "long long"}[dtype]
        call = f"{name}<{kind}>({', '.join(f'x[{at}]' for at in range(count))})"
        text, library = (
            f'{source}\nextern "C" long long run(long long* x) {{ return {call}; }}',
            tmp_path / f"{name}.so",
        )
        subprocess.run(["g++", "-shared", "-fPIC", "-xc++", "-", "-o", library], input=text, text=True, check=True)
        run = ctypes.CDLL(str(library)).run
        run.restype = ctypes.c_longlong
        return run

    def launch(source, *operands):
        launches.append(source)
        run, rows = (
            compiled(source, operands[0].dtype, len(operands)),
            torch.stack(torch.broadcast_tensors(*operands), -1),
        )
        made = [run((ctypes.c_longlong * len(row))(*row)) for row in rows.reshape(-1, len(operands)).tolist()]
        return torch.tensor(made, dtype=rows.dtype).view(rows.shape[:-1])

    launches, parse = [], fused.elementwise_kernel
    draws = [
        (torch.tensor(-(2**62) - 5), 7, [torch.arange(size) * 999 for size in shape]) for shape in ([], [5], [2, 3, 9])
    ]
    expected = [kernels.random_bits(*draw) for draw in draws]
    monkeypatch.setattr(hashes, "_is_on_gpu", lambda x: True)
    monkeypatch.setattr(fused, "elementwise_kernel", lambda source: functools.partial(launch, source))
    torch.testing.assert_close([kernels.random_bits(*draw) for draw in draws], expected, rtol=0, atol=0)
    assert len(launches) == 2 + 4 + 6


def test_without_nvrtc_the_draws_are_the_same(monkeypatch):
    def fail(*operands):
        raise RuntimeError("source\nnvrtc: error: failed to open libnvrtc-builtins.so")

    draw = torch.tensor(5), 7, [torch.arange(2), torch.arange(3)]
    expected = kernels.random_bits(*draw)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(hashes, "_can_compile", functools.cache(hashes._can_compile.__wrapped__))
    monkeypatch.setattr(fused, "elementwise_kernel", lambda source: fail)
    with pytest.warns(UserWarning, match="(?s)chain of ops.*libnvrtc-builtins") as warned:
        assert torch.equal(kernels.random_bits(*draw), expected)
    assert len(warned) == 1
