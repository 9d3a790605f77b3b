"""Factorisations, solvers and Fourier transforms, which pass only their batch dims through."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autopar.rules.rule import REWRITES, Call, Rule, dims, notation, rule

aten = torch.ops.aten


@rule(
    aten._linalg_det.default,
    aten._linalg_eigh.default,
    aten._linalg_slogdet.default,
    aten._linalg_solve_ex.default,
    aten._linalg_svd.default,
    aten.cholesky_inverse.default,
    aten.linalg_cholesky_ex.default,
    aten.linalg_eig.default,
    aten.linalg_inv_ex.default,
    aten.linalg_lu.default,
    aten.linalg_lu_factor_ex.default,
    aten.linalg_matrix_exp.default,
    aten.linalg_qr.default,
    aten.lu_unpack.default,
    aten.triangular_solve.default,
)
def by_matrix(call: Call) -> Rule | None:
    batch = call.shape[:-2]
    matrices = [tensor for tensor in call.inputs if tensor is not None and tensor.dtype != torch.int32]  # Not pivots.
    if call.op is aten._linalg_solve_ex.default and call["B"].shape == call.shape[:-1]:
        matrices = matrices[:1]  # B is a batch of vectors.
    if any(tensor.ndim != len(call.shape) or tensor.shape[:-2] != batch for tensor in matrices):
        return None  # A factorisation of the operand that broadcasts would count as a sum over the batch.

    def entry(tensor: Tensor | None) -> list[str]:
        shape = () if tensor is None else tuple(tensor.shape)
        shared = len(batch) if shape[: len(batch)] == batch else 0  # A result that was not asked for is empty.
        return [*dims(shared), *["_"] * (len(shape) - shared)]

    return Rule(notation(map(entry, call.inputs), map(entry, call.outputs)), contiguous=True)


_BROADCASTING = {
    aten.cholesky_solve.default: "... _ _, ... _ _",
    aten.linalg_householder_product.default: "... _ _, ... _",
    aten.linalg_lu_solve.default: "... _ _, ... _, ... _ _",
    aten.linalg_pinv.atol_rtol_tensor: "... _ _, ..., ...",
    aten.linalg_solve_triangular.default: "... _ _, ... _ _",
    aten.ormqr.default: "... _ _, ... _, ... _ _",
}


@rule(*_BROADCASTING)
def to_one_matrix(call: Call) -> Rule:
    return Rule(f"{_BROADCASTING[call.op]} -> ... _ _", contiguous=True)


def _as_traced(op: Any) -> Callable[[Tensor], Any]:
    """The kernel factorises the transpose of a contiguous real matrix, and backward asks the traced one if it was.

    When the program runs the operand is always contiguous, so one that was not is transposed to make up for that.
    """
    return lambda a: NotImplemented if a.is_contiguous() or a.is_complex() else op(a.mT.contiguous())


REWRITES.update({op: _as_traced(op) for op in (aten._linalg_det.default, aten._linalg_slogdet.default)})


@rule(aten._fft_r2c.default, aten._fft_c2r.default, aten._fft_c2c.default)
def fourier(call: Call) -> Rule:
    names = dims(len(call.shape), dict.fromkeys(call["dim"], "_"))
    return Rule(notation([names], [names]))
