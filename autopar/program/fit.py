"""At which sizes a plan with symbols keeps to the memory limit."""

from __future__ import annotations

import operator

from autopar.ir.records import has_val, placed, val_of
from autopar.layout.sizes import Values
from autopar.layout.substitution import sizes_in
from autopar.passes.driver import CompiledStep


class MemoryFit:
    """An estimate takes long, so there is none for a call in which no dim and no shard is longer than in one that fit.

    The symbols' own values would not tell, as with a tensor of `512 - n` rows.
    """

    def __init__(self, plan: CompiledStep) -> None:
        """The plan is known to fit at its example's sizes."""
        assert plan.graph.sizes is not None
        typed = [(val_of(node), placed(node).layout) for node in plan.graph.fx.nodes if has_val(node)]
        self._plan, self._lengths = plan, list(dict.fromkeys(sizes_in(typed)))
        self._fitting, self._too_large = [self._lengths_at(plan.graph.sizes.examples)], list[Values]()

    def holds(self, values: Values) -> bool:
        lengths = self._lengths_at(values)
        if any(_is_within(lengths, each) for each in self._fitting):
            return True
        if any(_is_within(each, lengths) for each in self._too_large):
            return False
        if self._plan.at(values).estimate.peak_bytes > self._plan.graph.strategy.memory_bytes:
            self._too_large = [lengths, *(each for each in self._too_large if not _is_within(lengths, each))]
            return False
        self._fitting = [lengths, *(each for each in self._fitting if not _is_within(each, lengths))]
        return True

    def _lengths_at(self, values: Values) -> Values:
        return tuple(size.at(values) for size in self._lengths)


def _is_within(smaller: Values, larger: Values) -> bool:
    return all(map(operator.le, smaller, larger))
