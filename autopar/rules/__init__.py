"""What each op's dims mean, one file for each family of ops. A rule never sees a mesh, a rank or a collective."""

import autopar.ir.kernels  # noqa: F401 (it defines ops that have rules)
from autopar.rules import (  # noqa: F401 (each registers its rules)
    attention,
    bags,
    batch_norm,
    convolution,
    diagonals,
    distances,
    experts,
    factories,
    group_norm,
    indexing,
    linalg,
    losses,
    matmul,
    norms,
    ordering,
    pointwise,
    quantization,
    recurrent,
    reductions,
    scatter,
    slicing,
    spatial,
    statistics,
    views,
)
