"""The emitter of attention. Keys that go round a ring are one call, whatever the number of ranks."""

from __future__ import annotations

from typing import Any

from torch import fx

from autopar.cost.attention import ATTENTION
from autopar.ir.emitted import Collective
from autopar.ir.kernels import own
from autopar.ir.nodes import operands, ring_of
from autopar.ir.reasons import KeysGoRound
from autopar.ir.records import origin_of
from autopar.layout import SEQUENCE_AXIS
from autopar.passes.emit.compute import compute, local_call
from autopar.passes.emit.emitter import Emitter, emits
from autopar.rank.ring import RINGS


@emits(*ATTENTION)
def _attention(step: Emitter, node: fx.Node, *args: Any) -> Any:
    """A rank without queries takes part too, as others need its keys."""
    if (cut := ring_of(node)) is None:
        return compute(step, node, *args)
    local, ring = local_call(step, node), ((SEQUENCE_AXIS,), cut.owners, cut.passed.owners)
    made = step.call(node, RINGS[ATTENTION.index(node.target)], (step.comm, ring, *args), [*local.types])
    made.kwargs = {**node.kwargs, **local.resized}
    keys = step.type(operands(node)[1 + (node.target is not own.attention.default)])
    reason = KeysGoRound(node.target is own.attention_backward.default)
    return step.record(made, Collective.of("ring", (SEQUENCE_AXIS,), 2 * keys.nbytes, origin_of(node), reason))
