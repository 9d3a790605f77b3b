"""Meshes, specs and layouts: which indices of a tensor each rank holds."""

from autopar.layout.mesh import DATA_AXIS, SEQUENCE_AXIS, Mesh
from autopar.layout.spec import ANY, Spec
from autopar.rank.layouts import Cut, GroupCut, Layout, Partial, Placement, Shape
from autopar.rank.owners import Owners

__all__ = [
    "ANY",
    "DATA_AXIS",
    "SEQUENCE_AXIS",
    "Cut",
    "GroupCut",
    "Layout",
    "Mesh",
    "Owners",
    "Partial",
    "Placement",
    "Shape",
    "Spec",
]
