"""Refuses code that would silently do nothing, as the weights of a program that only steps never have a gradient."""

from __future__ import annotations

import dis
import functools
import itertools
import traceback
from types import CodeType, FrameType

import torch
from torch.nn.utils import clip_grad

from autopar.errors import PlanError


def refuse_idle_use(name: str, reader: FrameType) -> None:
    """`zero_grad` may find no gradients. Clipping or an optimizer that finds none would silently do nothing."""
    for frame, _ in itertools.islice(traceback.walk_stack(reader), 4):
        if frame.f_code.co_filename == clip_grad.__file__:
            raise PlanError(
                f'"{name}" has no gradient outside the step, so this would clip nothing',
                fix="parallelize(..., clip_norm=1.0), and program.grad_norm for the norm",
            )
        if frame.f_code.co_name == "zero_grad":
            return
        if frame.f_code.co_name == "step" and isinstance(frame.f_locals.get("self"), torch.optim.Optimizer):
            raise PlanError(
                f'"{name}" is owned by an autopar program, so this optimizer would find no gradient for it',
                fix="give the program one optimizer, with a group for each setting; or keep the tensor out of params",
            )


def refuse_skipping(name: str, frame: FrameType) -> None:
    """Code that passes over weights with no gradient, as clipping by hand does, would pass over all of them."""
    is_ours = frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "autopar")
    if not (is_ours or "zero_grad" in frame.f_code.co_name) and _skips_if_none(frame.f_code, frame.f_lasti):
        raise PlanError(
            f'"{name}" has no gradient outside the step, so this code would pass over it',
            at=f"{frame.f_code.co_filename}:{frame.f_lineno}",
            fix="parallelize(..., clip_norm=1.0) and program.grad_norm; register_hook to change a gradient;"
            " or program.value_and_grad to see them",
        )


@functools.lru_cache(maxsize=256)
def _skips_if_none(code: CodeType, offset: int) -> bool:
    """Whether a branch or a filter asks if the `.grad` at `offset` is None, except to assert that or to reset it."""
    later = [op for op in dis.get_instructions(code) if op.offset > offset and op.opname != "EXTENDED_ARG"]
    while later[0].opname.startswith(("STORE_FAST", "LOAD_FAST", "COPY")):  # `grad = p.grad`, and then the test.
        del later[0]
    is_filter = code.co_name == "<lambda>" and later[0].argval is None and later[0].opname == "LOAD_CONST"
    if not (later[0].opname.endswith("_NONE") or is_filter):
        return False
    outcomes = [*later[1:3], *(op for op in later if op.offset == later[0].argval)]
    if any(op.opname == "LOAD_ASSERTION_ERROR" or "AssertionError" in op.argrepr for op in outcomes):
        return False
    uses = [op for op in later if op.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR")]
    steps = (op for op in uses if op.argval not in ("grad", "data", "detach_") or not op.opname.startswith("LOAD"))
    if (first := next(steps, None)) is None or first.argval not in ("grad", "zero_"):
        return True
    return first.opname == "STORE_ATTR" and later[later.index(first) - 2].opname != "LOAD_CONST"  # `p.grad = None`
