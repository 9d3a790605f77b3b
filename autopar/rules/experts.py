"""Ops in which each row `t` has its own expert, `ids[t]`: an int64 from 0 up to the number of experts.

No rank can run one on some of the experts and all of the rows. Where the experts are cut, the rows travel to them:
`passes/experts/` decides that.
"""

from __future__ import annotations

from autopar.ir.kernels import own
from autopar.rules.rule import Call, Rule, dims, notation, rule

ROWS, EXPERTS = "rows", "experts"


def _routed(text: str, call: Call, experts: int, linear_in: tuple[int, ...]) -> Rule:
    sizes = {ROWS: call["ids"].shape[0], EXPERTS: experts}
    return Rule(text, whole=[EXPERTS], linear_in=linear_in, sizes=sizes)


@rule(own.routed_mm.default)
def routed_mm(call: Call) -> Rule:
    return _routed("rows k, experts k n, rows -> rows n", call, call["weights"].shape[0], (0, 1))


@rule(own.routed_outer.default)
def routed_outer(call: Call) -> Rule:
    return _routed("rows k, rows n, rows -> experts k n", call, call["experts"], (0, 1))


@rule(own.routed_rows.default)
def routed_rows(call: Call) -> Rule:
    rest = dims(len(call.shape) - 1)
    return _routed(notation([[EXPERTS, *rest], [ROWS]], [[ROWS, *rest]]), call, call.shape[0], (0,))


@rule(own.routed_sum.default)
def routed_sum(call: Call) -> Rule:
    rest = dims(len(call.shape) - 1)
    return _routed(notation([[ROWS, *rest], [ROWS]], [[EXPERTS, *rest]]), call, call["experts"], (0,))
