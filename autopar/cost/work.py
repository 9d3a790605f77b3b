"""How much arithmetic an op is."""

from __future__ import annotations

import math

from torch import fx
from torch.utils.flop_counter import flop_registry

from autopar.ir.graph import ShardedGraph
from autopar.ir.kernels import own
from autopar.ir.nodes import operands, result_types, shape_of
from autopar.ir.records import FactorCut, choices_of, val_of
from autopar.ir.traits import is_view
from autopar.ir.types import example_type
from autopar.layout.sizes import example, examples

_PRODUCTS_OF_ATTENTION = {own.attention.default: 2, own.attention_backward.default: 5}
_PRODUCTS_OF_ATTENTION[own.attention_operand_gradients.default] = 5


def product_flops(node: fx.Node) -> int:
    """Of the whole op's matrix products and convolutions."""
    if node.target in _PRODUCTS_OF_ATTENTION:
        q, k = (examples(shape_of(x)) for x in operands(node)[node.target is not own.attention.default :][:2])
        return _PRODUCTS_OF_ATTENTION[node.target] * 2 * math.prod(q) * k[2]
    if node.target in (own.routed_mm.default, own.routed_outer.default):
        return 2 * math.prod(examples(shape_of(operands(node)[0]))) * example(shape_of(node)[-1])
    formula = flop_registry.get(getattr(node.target, "overloadpacket", None))
    if formula is None:
        return 0
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda value: example_type(val_of(value)))
    return formula(*args, **kwargs, out_val=example_type(val_of(node)))


def elements(node: fx.Node) -> int:
    """How many the whole op writes."""
    if is_view(node) or not hasattr(node.target, "overloadpacket"):
        return 0
    return sum(example(val.numel()) for val in result_types(node) if val is not None)


def share(node: fx.Node, graph: ShardedGraph) -> float:
    """The part of a completed op that one rank does in a step."""
    cuts = zip(choices_of(node), graph.mesh.shape)
    return 1 / math.prod(size for choice, size in cuts if isinstance(choice, FactorCut))


def work(node: fx.Node, graph: ShardedGraph) -> float:
    """One rank's operations in a step: those of the products, and one for each element written.

    Fused attention reaches about half of a plain product's rate, on CPUs and GPUs alike, so it counts twice.
    """
    return (product_flops(node) * (1 + (node.target in _PRODUCTS_OF_ATTENTION)) + elements(node)) * share(node, graph)
