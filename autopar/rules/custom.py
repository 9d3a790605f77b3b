"""`register_rule`: sharding rules for the user's own ops."""

from __future__ import annotations

import re
from typing import Any

from autopar import torch_private
from autopar.errors import SpecError
from autopar.rules.facts import Facts
from autopar.rules.rule import RULES, Call, Rule

_EXAMPLE = '"m k, k n -> m n"'
_DIM = r"(?:\.\.\.|\w+|\(\s*\w[\w\s]*\))"
_SIDE = rf"(?:\s|,|{_DIM}(?!\w))*"


def register_rule(op: Any, rule: str) -> None:
    """Say what the dims of a custom op mean, as for einsum: `register_rule(op, "m k, k n -> m n")`.

    `op` is made by `torch.library.custom_op`, or is one of `torch.ops`. The rule has one entry for each tensor argument
    and each result. The op must work on any part of a named dim; a dim that a result lacks is summed over. `_` is a dim
    that must stay whole, and `...` stands for any number of dims. `Program.verify` checks a rule.
    """
    overloads = torch_private.overloads_of(op)
    if not overloads:
        raise SpecError(f"{op!r} is no operator", fix="a torch.library.custom_op, or torch.ops.my_library.my_op")
    if not isinstance(rule, str) or not re.fullmatch(rf"{_SIDE}->{_SIDE}", rule):
        raise SpecError(f"the rule of {op} is {rule!r}", fix=_EXAMPLE)
    usable = [each for each in overloads if not torch_private.schema(each).is_mutable]
    if not usable:
        raise SpecError(
            f"{op} writes into its arguments, so it cannot have a rule", fix="an op that returns its result"
        )
    usable = [each for each in usable if not torch_private.composite_kernel(each)]
    if not usable:
        raise SpecError(f"{op} is traced as the ops that it is made of", fix="no rule: those ops have theirs")
    given, made = (set(re.findall(r"\w+", side)) - {"_"} for side in rule.split("->"))

    def checked(call: Call) -> Rule:
        # Nothing would tell the op how much to make of a dim that only its results have.
        written = Rule(rule, whole=sorted(made - given), contiguous=True)
        try:
            Facts(written, call)
        except ValueError as error:
            shapes = [
                ", ".join(str(list(t.shape)) for t in side if t is not None) for side in (call.inputs, call.outputs)
            ]
            problem = f'the rule "{rule}" does not fit {call.op}: {error}'
            raise SpecError(problem, shapes=" -> ".join(shapes), fix=f"a name for each dim, as in {_EXAMPLE}") from None
        return written

    RULES.update(dict.fromkeys(usable, checked))
