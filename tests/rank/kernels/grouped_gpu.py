"""A GPU's grouped product, played by the CPU's, with all that its meta kernel and its C++ check or assume."""

import torch

from autopar.rank.kernels import fused
from autopar.torch_private import no_modes


def _on_meta(x):
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def install(monkeypatch):
    """Returns the list of calls. As on a B200, the product over a group without rows is garbage."""
    calls, on_cpu = [], fused.grouped_mm

    def grouped_mm(a, b, ends):
        calls.append((a.shape, b.shape))
        with no_modes():
            like = on_cpu(*map(_on_meta, (a, b, ends)))
            lengths = ends.diff(prepend=ends.new_zeros(1))
            assert 0 < len(ends) < 1024 and ends.is_contiguous() and lengths.min() >= 0
            assert ends[-1] == (len(b) if b.ndim == 2 else len(a)) > 0, "later rows would not be written"
        assert a.data_ptr() % 16 == b.data_ptr() % 16 == 0 and b.stride(0) % 8 == 0
        assert like.shape[-1] % 8 == 0, "the result would be padded"
        made = on_cpu(a, b, ends)
        if b.ndim == 2:
            assert a.stride(1) != 1 and b.stride(1) == 1, "each group would need a multiple of 8 rows"
            made.masked_fill_(ends.diff(prepend=ends.new_zeros(1)).view(-1, 1, 1) == 0, torch.nan)
        assert (made.shape, made.stride()) == (like.shape, like.stride())
        return made

    monkeypatch.setattr(fused, "grouped_mm", grouped_mm)
    monkeypatch.setattr(fused, "has_grouped_mm", lambda device: True)
    monkeypatch.setattr(fused, "zeroes_empty_groups", lambda device: False)
    return calls
