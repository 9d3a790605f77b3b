"""Keeps wide values from passing between two runs, where the later one can compute them from narrow ones."""

from __future__ import annotations

from torch import Tensor, fx

from autopar.ir.records import Origin, attach, find, origin_of, type_of, val_of
from autopar.ir.runs import can_wait, is_compute, is_item, is_product, is_pure, places_of
from autopar.ir.ties import compared_values
from autopar.ir.traits import is_view, traits
from autopar.layout.sizes import example
from autopar.rank import collectives

_LONGEST_CHAIN = 12
_MOST_READ = 0.75
"""Of a value's own bytes: what a chain may start from, to be worth repeating."""


def repeat_what_grows(graph: fx.Graph) -> None:
    """Compute a value again in each run that reads it, if it is a few pointwise ops away from much smaller ones.

    So 16-bit logits pass the collectives of a loss, and no float32 copy of them does.
    """
    places, place = places_of(graph), ("", "")
    chains: dict[fx.Node, list[fx.Node]] = {}
    here: dict[fx.Node, fx.Node] = {}  # What the present run has computed, or has a copy of.
    replaced, compared = set[fx.Node](), compared_values(graph.nodes)
    for node in list(graph.nodes):
        if not (is_item(node) or is_pure(node) or can_wait(node)):
            here, chains = {}, chains if _only_communicates(node) else {}
        elif places.get(node, place) != place:
            here, chains, place = {}, chains if places[node][0] == place[0] else {}, places[node]
        fuses = is_compute(node) and not is_product(node)
        for value in node.all_input_nodes if (fuses and not is_view(node)) or can_wait(node) else ():
            if value in chains and (value in here or _grows(chains[value])):
                for link in chains[value] if value not in here else ():
                    _copy_before(node, link, here, chains)
                replaced.update(chains[value])
                node.replace_input_with(value, here[value])
        if fuses and _is_elementwise(node) and node not in compared:
            _extend(chains, node)
        if not is_view(node) or all(here.get(value) is value for value in node.all_input_nodes):
            here[node] = node
    for node in sorted(replaced, reverse=True):
        if not node.users:
            graph.erase_node(node)


def _copy_before(
    user: fx.Node, link: fx.Node, here: dict[fx.Node, fx.Node], chains: dict[fx.Node, list[fx.Node]]
) -> None:
    if link not in here:
        with user.graph.inserting_before(user):
            here[link] = copy = user.graph.node_copy(link, lambda value: here.get(value, value))
        here[copy] = attach(copy, origin_of(user))
        _extend(chains, copy)


def _extend(chains: dict[fx.Node, list[fx.Node]], node: fx.Node) -> None:
    """A chain ends in its value. It starts from stored values, and from the results of chains that do not grow."""
    before = (chain for value in node.all_input_nodes if (chain := chains.get(value)) and _grows(chain))
    chain = [*sorted({link for each in before for link in each}), node]
    if len(chain) <= _LONGEST_CHAIN:
        chains[node] = chain


def _grows(chain: list[fx.Node]) -> bool:
    read = {value for link in chain for value in link.all_input_nodes}.difference(chain)
    made = max(_bytes(link) for link in chain if not is_view(link)) if not all(map(is_view, chain)) else 0
    return 0 < sum(map(_bytes, read)) <= _MOST_READ * min(made, _bytes(chain[-1]))


def _bytes(value: fx.Node) -> int:
    return example(type_of(value).nbytes)


def _is_elementwise(node: fx.Node) -> bool:
    kind = traits(node)
    return (kind.pointwise or kind.view or kind.cast) and isinstance(val_of(node), Tensor)


def _only_communicates(node: fx.Node) -> bool:
    """Any other call may overwrite what a chain starts from. A reduction overwrites only what nothing else reads."""
    is_collective = getattr(node.target, "__module__", None) == collectives.__name__
    return is_collective and getattr(find(node, Origin), "phase", "update") != "update"
