"""autopar: a static-graph auto-parallel compiler for PyTorch."""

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
