"""What each op's dims mean, one file for each family of ops. A rule never sees a mesh, a rank or a collective."""

from autopar.rules import (
    attention,
    batch_norm,
    factories,
    indexing,
    losses,
    matmul,
    norms,
    pointwise,
    reductions,
    slicing,
    views,
)

__all__ = [
    "attention",
    "batch_norm",
    "factories",
    "indexing",
    "losses",
    "matmul",
    "norms",
    "pointwise",
    "reductions",
    "slicing",
    "views",
]
