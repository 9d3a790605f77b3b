"""What each line of a function does with variables, attributes and items, read from its bytecode.

self.calls += 1              local self, .calls          UPDATE
x = x * cfg["scale"]         global cfg, ["scale"]       READ
getattr(layer, name, None)   local layer, .<name>        READ
make().eps                   unknown, .eps               READ
"""

from __future__ import annotations

import collections
import enum
import functools
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

from autopar.trace.python.instructions import Op, arguments, operand_ends, ops_of


class Use(enum.Enum):
    READ = enum.auto()  # Anything may be done with the value, so all of a container counts as read.
    LINK = enum.auto()  # It is only given a local name or compared with None.
    SIZE = enum.auto()
    MEMBER = enum.auto()  # The last step is no subscript, but the left side of `in`.
    STORE = enum.auto()
    CHANGE = enum.auto()  # It is read and stored, as by `*=`.
    UPDATE = enum.auto()  # It is read only to add to it.


class Variable(NamedTuple):
    """A key that is the value of a local variable."""

    name: str


class ComputedKey(NamedTuple):
    """A key that is not known, except that it starts with `prefix`, as f"layer{i}" does."""

    prefix: str


ANY = ComputedKey("")


class PathStep(NamedTuple):
    is_item: bool
    key: object
    may_be_absent: bool = False


class Access(NamedTuple):
    scope: str  # "local", "cell", "global", "globals", "import" or "unknown"
    name: str
    steps: tuple[PathStep, ...]
    use: Use
    # For a store: where its line must start running for the store to be certain.
    certain_from: int = -1
    variables: tuple[str, ...] = ()  # Those that are keys of its steps.


_LOADS = {"LOAD_FAST": "local", "LOAD_DEREF": "cell", "LOAD_GLOBAL": "global"}
LOOKUPS = ("get", "setdefault")
_ADDING = ("+", "-", "+=", "-=")
_STORES = {"STORE_DEREF": "cell", "STORE_GLOBAL": "global"}


def nested_codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from nested_codes(constant)


@functools.lru_cache(maxsize=4096)
def global_names(code: CodeType) -> list[str]:
    return [op.argument for op in ops_of(code) if op.name in ("LOAD_GLOBAL", "STORE_GLOBAL")]


def accesses_by_line(code: CodeType) -> dict[int, list[Access]]:
    return _parsed(code, id(code))  # Code objects with different line numbers can be equal.


@functools.lru_cache(maxsize=4096)
def _parsed(code: CodeType, identity: int) -> dict[int, list[Access]]:
    return _Parser(code).parse()


class _Parser:
    def __init__(self, code: CodeType) -> None:
        self.code, self.ops = code, ops_of(code)
        self.lines: dict[int, list[Access]] = collections.defaultdict(list)
        self.assigned: dict[int, set[str]] = collections.defaultdict(set)  # By line: locals set on it so far.
        self.additions: set[int] = set()  # Where the stores start that only end an update.
        # By start of the arguments of a `get`: its item and its end.
        self.lookups: dict[int, tuple[PathStep, int]] = {}
        self.last_steps: dict[int, PathStep | Use] = {}  # By end of a first argument: what the builtin does to it.

    def parse(self) -> dict[int, list[Access]]:
        index = 0
        while (op := self.ops[index]).name != "END":
            self._note_call(index)
            if op.name == "STORE_FAST":
                self.assigned[op.line].add(op.argument)
            elif op.name == "MATCH_CLASS":
                self._emit(op, Access("unknown", "", (PathStep(False, ANY, True),), Use.READ))
            elif op.name == "IMPORT_NAME":
                level, names = self.ops[index - 2].argument, self.ops[index - 1].argument
                for name in names if type(names) is tuple and type(level) is int else ():
                    self._emit(op, Access("import", "." * level + op.argument, (PathStep(False, name),), Use.READ))
            access, end = self._access(index)
            if access is not None and index not in self.additions:
                self._emit(op, self._refined(access, index, end))
            index = end
        for end, step in self.last_steps.items():
            if isinstance(step, PathStep):
                self._emit(self.ops[end - 1], Access("unknown", "", (step,), Use.READ))
        return dict(self.lines)

    def _emit(self, op: Op, access: Access) -> None:
        access = access._replace(variables=tuple(step.key.name for step in access.steps if type(step.key) is Variable))
        if access.scope != "unknown" or access.steps:
            self.lines[op.line].append(access)
        if access.scope == "local" and access.steps and access.name in self.assigned[op.line]:
            # Locals are looked at when the line starts, which is too early for `[m.p for m in layers]`.
            self.lines[op.line].append(access._replace(scope="unknown", name=""))

    def _access(self, index: int) -> tuple[Access | None, int]:
        """The access that starts at this op, and the index after it."""
        op = self.ops[index]
        if op.name in _STORES:
            return Access(_STORES[op.name], op.argument, (), Use.STORE), index + 1
        if op.name == "LOAD_FAST" and op.argument in self.code.co_freevars:
            return None, index + 1  # Python 3.13 passes a cell on to a nested function this way.
        if (op.name, op.argument, self.ops[index + 1].name) == ("LOAD_GLOBAL", "globals", "CALL"):
            return self._extended("globals", "", [], index + 2)
        if op.name in _LOADS:
            scope, name, steps = _LOADS[op.name], op.argument, []
        elif op.name == "LOAD_ATTR":
            scope, name, steps = "unknown", "", [PathStep(False, op.argument)]
        else:
            return None, index + 1
        return self._extended(scope, name, steps, index + 1)

    def _extended(self, scope: str, name: str, steps: list[PathStep], index: int) -> tuple[Access, int]:
        use = Use.READ
        while use is Use.READ and not self.ops[index].is_target:
            step, use, end = self._step(index)
            if step is None:
                break
            steps.append(step)
            if end is None:
                break
            index = end
        return Access(scope, name, tuple(steps), use), index

    def _step(self, index: int) -> tuple[PathStep | None, Use, int | None]:
        """What is done to the value on the stack, and where the access goes on, if it does."""
        ops, op = self.ops, self.ops[index]
        if index in self.lookups:
            return self.lookups[index][0], Use.READ, self.lookups[index][1]
        if op.name == "LOAD_ATTR":
            self._note_call(index)
            if op.argument in LOOKUPS and len(given := arguments(ops, index + 1)) in (1, 2):
                self._note_lookup(given)
            return PathStep(False, op.argument), Use.READ, index + 1
        if op.name == "STORE_ATTR":
            return PathStep(False, op.argument), Use.STORE, index + 1
        if (op.name, op.argument, ops[index + 1].name) == ("COPY", 1, "LOAD_ATTR"):
            return PathStep(False, ops[index + 1].argument), Use.UPDATE, index + 2
        for end in operand_ends(ops, index):
            after = ops[end]
            use = {"BINARY_SUBSCR": Use.READ, "STORE_SUBSCR": Use.STORE}.get(after.name)
            if (after.name, after.argument) == ("COPY", 2):
                use = Use.UPDATE
            if use is not None and not after.is_target:
                key = self._key(range(index, end))
                # The ops of a key that is not a constant are accesses of their own.
                is_simple = type(key) is not ComputedKey and ops[index].name != "LOAD_DEREF"
                return PathStep(True, key), use, end + 1 if is_simple else None
        return None, Use.READ, None

    def _key(self, span: range) -> object:
        op = self.ops[span.start]
        if len(span) == 1 and op.name == "LOAD_CONST":
            return op.argument
        if len(span) == 1 and op.name in ("LOAD_FAST", "LOAD_DEREF") and op.argument not in self.assigned[op.line]:
            return Variable(op.argument)
        if op.name == "LOAD_CONST" and type(op.argument) is str and self.ops[span[-1]].name == "BUILD_STRING":
            return ComputedKey(op.argument)
        return ANY

    def _note_lookup(self, given: list[range]) -> None:
        """The access goes on after the call if the arguments hold none of their own, as in `.setdefault(name, [])`."""
        ops, key = self.ops, self._key(given[0])
        default = [ops[index] for span in given[1:] for index in span]
        is_simple = type(key) is not ComputedKey and ops[given[0].start].name != "LOAD_DEREF"
        if is_simple and all(op.name in ("LOAD_CONST", "BUILD_LIST", "BUILD_MAP") for op in default):
            is_zero = [(op.name, op.argument) for op in default] == [("LOAD_CONST", 0)]
            self.lookups[given[0].start] = PathStep(True, key, may_be_absent=not is_zero), given[-1].stop + 1
        else:
            self.last_steps[given[0].start] = PathStep(True, key)

    def _note_call(self, index: int) -> None:
        """Builtins such as getattr act on their first argument, whose access is parsed next."""
        op = self.ops[index]
        if op.name == "LOAD_ATTR" and op.argument == "__getattribute__" and self.code.co_argcount:
            given = arguments(self.ops, index + 1)
            step = PathStep(False, self._key(given[-1]) if given else ANY)
            access, end = self._extended("local", self.code.co_varnames[0], [step], given[-1].stop + 1 if given else -1)
            self._emit(op, self._refined(access, index, end))
        if op.name == "LOAD_GLOBAL" and op.argument in ("setattr", "delattr"):
            self._note_store(op, arguments(self.ops, index + 1)[1:])
        if op.argument == "__setattr__" and op.name == "LOAD_ATTR":
            self._note_store(op, arguments(self.ops, index + 1)[-2:])
        if op.name != "LOAD_GLOBAL" or op.argument not in ("getattr", "hasattr", "vars", "len"):
            return
        given = arguments(self.ops, index + 1)
        if op.argument == "len":
            self.last_steps.update({span.stop: Use.SIZE for span in given})
        else:
            end = given[0].stop if given else self._access(index + 1)[1]
            self.last_steps[end] = PathStep(False, self._key(given[1]) if len(given) > 1 else ANY, True)

    def _note_store(self, op: Op, given: list[range]) -> None:
        self._emit(op, Access("unknown", "", (PathStep(False, self._key(given[0]) if given else ANY),), Use.STORE))

    def _refined(self, access: Access, start: int, end: int) -> Access:
        """The access with a narrower use, where the ops around it show one."""
        ops, after = self.ops, self.ops[end]
        if access.use is Use.STORE:
            return access._replace(certain_from=self._straight_from(start))
        if access.use is Use.UPDATE:  # An in-place operator ends its statement, so the next one is this one's.
            operators = (op.argument for op in ops[end:] if op.name == "BINARY_OP" and op.argument.endswith("="))
            return access if next(operators, None) in _ADDING else access._replace(use=Use.CHANGE)
        if access.use is not Use.READ or after.is_target:
            return access
        last = self.last_steps.pop(end, None)
        if isinstance(last, PathStep):
            return access._replace(steps=(*access.steps, last))
        if last is not None:
            return access._replace(use=last)
        is_searched = after.name == "CONTAINS_OP" and access.scope != "unknown" and not ops[start].is_target
        if is_searched and type(key := self._key(range(start - 1, start))) is not ComputedKey:
            return access._replace(steps=(*access.steps, PathStep(True, key)), use=Use.MEMBER)
        is_named = after.name == "STORE_FAST" and ops[end + 1].line != after.line
        is_none = (after.name == "JUMP" and after.argument.endswith("NONE")) or (
            (after.name, ops[end + 1].name) == ("LOAD_CONST", "IS_OP")
        )
        if is_named or is_none:
            return access._replace(use=Use.LINK)
        for operator in operand_ends(ops, end):  # `n += 1`, and `self.n = self.n + 1`
            is_adding = ops[operator].name == "BINARY_OP" and ops[operator].argument in _ADDING
            if is_adding and self._is_store_to(access, operator + 1):
                self.additions.add(operator + 1)
                return access._replace(use=Use.UPDATE)
        return access

    def _is_store_to(self, access: Access, index: int) -> bool:
        is_known = access.scope != "unknown" and all(type(step.key) is not ComputedKey for step in access.steps)
        steps = access.steps
        if steps[-2:-1] == (PathStep(False, "get"),):  # `counts[key] = counts.get(key, 0) + 1`
            steps = (*steps[:-2], steps[-1])
        return is_known and self._access(index)[0] == access._replace(steps=steps, use=Use.STORE)

    def _straight_from(self, index: int) -> int:
        """The offset at which this op's line starts, or -1 if it branches before the op."""
        ops = self.ops
        while ops[index - 1].line == ops[index].line:
            index -= 1
            if ops[index].name == "JUMP":
                return -1
        return ops[index].offset
