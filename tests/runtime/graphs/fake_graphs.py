"""CUDA graphs, acted out on a CPU: a capture changes nothing and reads nothing, and a replay runs no Python.

Each op is noted with the very tensors that it used, and with its numbers as they were.
"""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from autopar.rank.update import scaling
from autopar.runtime.graphs import cuda


def _tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


class Graph(TorchDispatchMode):
    def __init__(self, made):
        super().__init__()
        self.calls, self.replays, self._overwritten = [], 0, []
        made.append(self)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        given = dict(zip((each.name for each in op._schema.arguments), args)) | kwargs
        written = [
            given.get(each.name) for each in op._schema.arguments if each.alias_info and each.alias_info.is_write
        ]
        self._overwritten += [(value.detach(), value.clone()) for value in _tensors(written)]
        made = op(*args, **kwargs)
        # `.data = ...` gives a tensor other memory, which the graph must not follow.
        fixed = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, made))
        self.calls.append((op, *fixed))
        return made

    def end(self):
        self.__exit__(None, None, None)
        for value, before in reversed(self._overwritten):
            value.copy_(before)
        self._overwritten = []

    def replay(self):
        self.replays += 1
        for op, args, kwargs, made in self.calls:
            for old, new in zip(_tensors(made), _tensors(op(*args, **kwargs))):
                if old.untyped_storage().data_ptr() != new.untyped_storage().data_ptr():
                    old.untyped_storage().copy_(new.untyped_storage())

    def reset(self):
        self.calls = None

    def names(self):
        return {op.__name__.partition(".")[0] for op, *_ in self.calls}


def install(monkeypatch):
    """Returns the list of all graphs that get made."""
    made = []
    monkeypatch.setattr(cuda, "can_record", lambda device: True)
    monkeypatch.setattr(cuda, "recording_on", lambda device, sharing: contextlib.nullcontext())
    monkeypatch.setattr(cuda, "begin", lambda sharing: Graph(made).__enter__())
    monkeypatch.setattr(cuda, "end", Graph.end)
    monkeypatch.setattr(scaling, "_is_known_to_be_one", lambda factor: False)
    return made
