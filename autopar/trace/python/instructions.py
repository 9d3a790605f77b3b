"""A function's bytecode in one form for Python 3.10 to 3.13."""

from __future__ import annotations

import dis
from types import CodeType
from typing import Any, NamedTuple

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_RENAMED = {
    "LOAD_METHOD": "LOAD_ATTR",
    "LOAD_SUPER_ATTR": "LOAD_ATTR",
    "LOAD_FAST_CHECK": "LOAD_FAST",
    "LOAD_NAME": "LOAD_GLOBAL",
    "CALL_FUNCTION": "CALL",
    "CALL_METHOD": "CALL",
    "DUP_TOP": "COPY",
    "DUP_TOP_TWO": "COPY",
}
_FUSED = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}


class Op(NamedTuple):
    name: str
    argument: Any
    line: int
    offset: int
    effect: int  # On the depth of the stack.
    is_target: bool  # Of a jump, so the value on the stack may come from elsewhere.


def ops_of(code: CodeType) -> list[Op]:
    """The instructions, then a few "END"s so that looking ahead needs no bounds check."""
    starts = dict(dis.findlinestarts(code))
    ops: list[Op] = []
    line, effect, is_target = code.co_firstlineno, 0, False
    for instruction in dis.get_instructions(code):
        name, argument, offset = instruction.opname, instruction.argval, instruction.offset
        line = starts.get(offset) or line
        is_target |= instruction.is_jump_target
        if name in ("EXTENDED_ARG", "NOP"):
            continue
        effect += dis.stack_effect(instruction.opcode, instruction.arg)
        if name == "PRECALL":
            continue
        if name in _FUSED:
            for part, variable in zip(_FUSED[name], argument):
                ops.append(Op(part, variable, line, offset, 1 if part == "LOAD_FAST" else -1, is_target))
                is_target = False
        else:
            if instruction.opcode in _JUMPS:
                name, argument = "JUMP", name
            elif name.startswith(("INPLACE_", "BINARY_")) and name not in ("BINARY_SUBSCR", "BINARY_SLICE"):
                name = "BINARY_OP"
            elif name.startswith("DUP_TOP"):
                argument = effect
            ops.append(Op(_RENAMED.get(name, name), argument, line, offset, effect, is_target))
        effect, is_target = 0, False
    return ops + [Op("END", None, -1, -1, 0, True)] * 3


def operand_ends(ops: list[Op], start: int) -> list[int]:
    """Each index at which the ops from `start` have pushed just one value, and used none from below it."""
    ends: list[int] = []
    if not ops[start].name.startswith(("LOAD_", "PUSH_NULL")):
        return ends
    depth = 0
    for index in range(start, len(ops)):
        depth += ops[index].effect
        if depth < 1 or ops[index].is_target or ops[index].name == "JUMP":
            break
        if depth == 1:
            ends.append(index + 1)
    return ends


def arguments(ops: list[Op], start: int) -> list[range]:
    """The ops of each positional argument of the call whose first starts here. Empty if they branch."""
    ends, depth = {0: start}, 0
    for index in range(start, len(ops)):
        op = ops[index]
        if op.name == "CALL" and depth == op.argument and all(count in ends for count in range(depth)):
            return [range(ends[count], ends[count + 1]) for count in range(depth)]
        depth += op.effect
        if depth < 1 or op.is_target or op.name == "JUMP":
            break
        ends[depth] = index + 1
    return []
