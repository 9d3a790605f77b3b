"""A function's bytecode in one form for Python 3.11 to 3.14."""

from __future__ import annotations

import dis
import sys
from types import CodeType
from typing import Any, NamedTuple

from autopar.errors import TraceError

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_SKIPPED = ("EXTENDED_ARG", "NOP", "NOT_TAKEN")
_RENAMED = {
    "LOAD_METHOD": "LOAD_ATTR",
    "LOAD_SUPER_ATTR": "LOAD_ATTR",
    "LOAD_FAST_CHECK": "LOAD_FAST",
    "LOAD_FAST_BORROW": "LOAD_FAST",
    "LOAD_SMALL_INT": "LOAD_CONST",
    "LOAD_NAME": "LOAD_GLOBAL",
    "LOAD_FROM_DICT_OR_GLOBALS": "LOAD_GLOBAL",
    "LOAD_CLASSDEREF": "LOAD_DEREF",
    "LOAD_FROM_DICT_OR_DEREF": "LOAD_DEREF",
}
_FUSED = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}
_PARSED = """BINARY_OP BINARY_SUBSCR BUILD_STRING CALL COPY IMPORT_NAME IS_OP LOAD_ATTR LOAD_CONST LOAD_DEREF LOAD_FAST
    LOAD_GLOBAL MATCH_CLASS PRECALL STORE_ATTR STORE_DEREF STORE_FAST STORE_GLOBAL STORE_SUBSCR"""
# These fetch nothing by name from the user's objects. What they take from the stack counts as read whole.
_PLAIN = """ASYNC_GEN_WRAP BEFORE_ASYNC_WITH BEFORE_WITH BINARY_SLICE BUILD_CONST_KEY_MAP BUILD_INTERPOLATION BUILD_LIST
    BUILD_MAP BUILD_SET BUILD_SLICE BUILD_TEMPLATE BUILD_TUPLE CALL_FUNCTION_EX CALL_INTRINSIC_1 CALL_INTRINSIC_2
    CALL_KW CHECK_EG_MATCH CHECK_EXC_MATCH CLEANUP_THROW COMPARE_OP CONTAINS_OP CONVERT_VALUE COPY_FREE_VARS DELETE_ATTR
    DELETE_DEREF DELETE_FAST DELETE_GLOBAL DELETE_NAME DELETE_SUBSCR DICT_MERGE DICT_UPDATE END_ASYNC_FOR END_FOR
    END_SEND FORMAT_SIMPLE FORMAT_VALUE FORMAT_WITH_SPEC FOR_ITER GET_AITER GET_ANEXT GET_AWAITABLE GET_ITER GET_LEN
    GET_YIELD_FROM_ITER IMPORT_FROM IMPORT_STAR JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT JUMP_FORWARD
    JUMP_IF_FALSE_OR_POP JUMP_IF_TRUE_OR_POP KW_NAMES LIST_APPEND LIST_EXTEND LIST_TO_TUPLE LOAD_ASSERTION_ERROR
    LOAD_BUILD_CLASS LOAD_CLOSURE LOAD_COMMON_CONSTANT LOAD_FAST_AND_CLEAR LOAD_LOCALS LOAD_SPECIAL MAKE_CELL
    MAKE_FUNCTION MAP_ADD MATCH_KEYS MATCH_MAPPING MATCH_SEQUENCE POP_EXCEPT POP_ITER POP_JUMP_BACKWARD_IF_FALSE
    POP_JUMP_BACKWARD_IF_NONE POP_JUMP_BACKWARD_IF_NOT_NONE POP_JUMP_BACKWARD_IF_TRUE POP_JUMP_FORWARD_IF_FALSE
    POP_JUMP_FORWARD_IF_NONE POP_JUMP_FORWARD_IF_NOT_NONE POP_JUMP_FORWARD_IF_TRUE POP_JUMP_IF_FALSE POP_JUMP_IF_NONE
    POP_JUMP_IF_NOT_NONE POP_JUMP_IF_TRUE POP_TOP PREP_RERAISE_STAR PRINT_EXPR PUSH_EXC_INFO PUSH_NULL RAISE_VARARGS
    RERAISE RESUME RETURN_CONST RETURN_GENERATOR RETURN_VALUE SEND SETUP_ANNOTATIONS SET_ADD SET_FUNCTION_ATTRIBUTE
    SET_UPDATE STORE_NAME STORE_SLICE SWAP TO_BOOL UNARY_INVERT UNARY_NEGATIVE UNARY_NOT UNARY_POSITIVE UNPACK_EX
    UNPACK_SEQUENCE WITH_EXCEPT_START YIELD_VALUE"""
KNOWN = frozenset([*_SKIPPED, *_RENAMED, *_FUSED, *_PARSED.split(), *_PLAIN.split()])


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
        if name not in KNOWN:
            raise TraceError(
                f"autopar cannot tell what the instruction {name} of Python {sys.version.split()[0]} reads",
                at=f"{code.co_filename}:{line}",
                fix="Python 3.11 to 3.14",
            )
        if name in _SKIPPED:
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
            elif name == "BINARY_OP":
                name, argument = "BINARY_SUBSCR" if instruction.argrepr == "[]" else name, instruction.argrepr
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
