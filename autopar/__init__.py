"""autopar: a static-graph auto-parallel compiler for PyTorch."""

import importlib
from typing import TYPE_CHECKING

from autopar.errors import (
    AutoparError,
    AutoparWarning,
    CheckpointError,
    LaunchError,
    PlanError,
    RankError,
    SpecError,
    TraceError,
)
from autopar.ir.cluster import Cluster
from autopar.ir.strategy import Decentralized, Strategy
from autopar.layout import ANY, Mesh
from autopar.planner.plans import Plan
from autopar.program.api import parallelize, plan
from autopar.program.program import Program
from autopar.program.wrap import program_of, wrap
from autopar.rules.custom import register_rule
from autopar.runtime.data.parts import local
from autopar.runtime.launch import launch, rank, world_size
from autopar.trace.marks import shard_op, shard_tensor, stage
from autopar.trace.regions import recompute

__all__ = [
    "ANY",
    "AutoparError",
    "AutoparWarning",
    "CheckpointError",
    "Cluster",
    "Decentralized",
    "LaunchError",
    "Mesh",
    "Plan",
    "PlanError",
    "Program",
    "RankError",
    "SpecError",
    "Strategy",
    "TraceError",
    "launch",
    "local",
    "parallelize",
    "plan",
    "program_of",
    "rank",
    "recompute",
    "register_rule",
    "shard_op",
    "shard_tensor",
    "stage",
    "world_size",
    "wrap",
]


if not TYPE_CHECKING:  # Or a misspelt name would pass the type check.

    def __getattr__(name):
        """The plug-ins import their trainers, which takes seconds."""
        if name in ("hf", "lightning"):
            return importlib.import_module(f"autopar.{name}")
        raise AttributeError(f"module 'autopar' has no attribute {name!r}")
