"""A CUDA build of torch traces on fake CUDA tensors with no GPU, but for autograd's engine, which is acted out."""

import heapq

import pytest
import torch
from torch.autograd.graph import get_gradient_edge

from autopar import torch_private
from autopar.ir.recorder import Recorder
from autopar.program import api
from autopar.runtime.control import world
from autopar.trace import constants


class Engine:
    """Calls each node of the backward graph, latest first. Torch's own engine asks the driver for streams."""

    running = None

    @torch.no_grad()
    def __call__(self, outputs, grads, keep, create, inputs, *_, **__):
        self._grads, self._waiting = {}, []
        for output, grad in zip(outputs, grads):
            self._give(output.grad_fn, output.output_nr, grad)
        while self._waiting:
            _, node = heapq.heappop(self._waiting)
            self.running, given = node._sequence_nr(), self._grads[node]
            edges = node.next_functions
            if hasattr(node, "apply"):  # A custom function has a result for each argument, and an edge for each tensor.
                zeros = (torch.zeros(each.shape, dtype=each.dtype, device="cuda") for each in node._input_metadata)
                made = node.apply(*(zero if grad is None else grad for grad, zero in zip(given, zeros)))
                made = [grad for grad, is_needed in zip(made, node.needs_input_grad) if is_needed]
                edges = [edge for edge in edges if edge[0] is not None]
            else:
                made = node(*given)
            for edge, grad in zip(edges, [made] if torch.is_tensor(made) else made or ()):
                self._give(*edge, grad)
        self.running = None
        with torch.enable_grad():
            return tuple(self._grads.get(get_gradient_edge(each).node, [None])[0] for each in inputs)

    def _give(self, node, index, grad):
        if node is None or grad is None:
            return
        if node not in self._grads and node.next_functions:
            heapq.heappush(self._waiting, (-node._sequence_nr(), node))
        totals, like = self._grads.setdefault(node, [None] * len(node._input_metadata)), node._input_metadata[index]
        grad = grad.sum_to_size(like.shape).to(like.dtype)
        totals[index] = grad if totals[index] is None else totals[index] + grad


@pytest.fixture(autouse=True)
def with_a_gpu(monkeypatch):
    """Constants stay on the host."""
    if not torch.backends.cuda.is_built() or torch.cuda.is_available():
        pytest.skip("for a CUDA build with no GPU")

    def constant(recorder, tensor):
        if recorder.knows(tensor):
            return tensor
        with torch_private.patched(recorder.graph, "device", torch.device("cpu")):
            value = recorder.read(add_constant(recorder, tensor))
        return recorder.fake(value)

    def on_host(values, graph):
        placed = {node: node.kwargs for node in graph.fx.nodes if "device" in node.kwargs}
        for node, kwargs in placed.items():
            node.kwargs = {**kwargs, "device": torch.device("cpu")}
        found = evaluate(values, graph)
        for node, kwargs in placed.items():
            node.kwargs = kwargs
        return found

    engine, add_constant, evaluate = Engine(), Recorder.constant, constants.evaluate
    monkeypatch.setattr(torch.autograd, "_engine_run_backward", engine)
    monkeypatch.setattr(torch_private, "running_autograd_number", lambda: engine.running)
    monkeypatch.setattr(Recorder, "constant", constant)
    monkeypatch.setattr(constants, "evaluate", on_host)
    monkeypatch.setattr(api, "is_available", lambda device: True)
    monkeypatch.setattr(world, "checked_device", lambda device: torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *_, **__: True)
