"""Options that change what a step costs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from autopar import limits
from autopar.errors import PlanError, SpecError
from autopar.ir.cluster import Cluster
from autopar.ir.units import parse_bytes
from autopar.layout import DATA_AXIS, SEQUENCE_AXIS, Mesh

SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero_bubble")
CHEAP = "cheap"


@dataclass(frozen=True)
class Decentralized:
    """Let each `dp` replica train its own weights on its own rows, and average them with its peers'.

    These are other mathematics than one device's.

    Attributes:
        peers: Average with "all" replicas, or with "shift_one": one peer, another at each exchange.
        interval: Exchange on every so many steps, beginning with the first.
        hierarchical: Average within each host, and let the hosts exchange as if they were the replicas.
        precision: "full", or "uint8" to send differences in 8 bits to both neighbours on a ring.
    """

    peers: str = "all"
    interval: int = 1
    hierarchical: bool = False
    precision: str = "full"

    def __post_init__(self) -> None:
        if self.peers not in ("all", "shift_one"):
            raise SpecError(f"peers is {self.peers!r}", fix='"all" or "shift_one"')
        if type(self.interval) is not int or self.interval < 1:
            raise SpecError(f"interval is {self.interval!r}", fix="a whole number of steps from 1 up")
        if type(self.hierarchical) is not bool:
            raise SpecError(f"hierarchical is {self.hierarchical!r}", fix="True or False")
        if self.precision not in ("full", "uint8"):
            raise SpecError(f"precision is {self.precision!r}", fix='"full" or "uint8"')
        if self.precision == "uint8" and self.peers != "all":
            raise SpecError('precision="uint8" runs on a ring, so peers does not apply', fix="leave peers out")

    def check_pairs(self, count: int) -> None:
        """`count` is the number of replicas or, with a hierarchy, of hosts."""
        if self.peers == "shift_one" and count % 2 and count > 1:
            who = "hosts" if self.hierarchical else "replicas"
            raise PlanError(
                f'peers="shift_one" pairs the {who} off, which needs an even number, but there are {count}',
                fix=f'an even number of {who}, or peers="all"',
            )


@dataclass(frozen=True, kw_only=True)
class Strategy:
    """How to run a step, beyond the specs.

    Attributes:
        zero: 1, 2 or 3 shards the optimizer's state, also the gradients, or also the parameters, over `dp` and `cp`.
        zero_group: Shard over `cp` and groups of this many neighbouring `dp` ranks, and let the groups be replicas.
        microbatches: Run the batch in this many parts, at most one for each row. The result is the whole batch's.
        independent_microbatches: Treat each part as a batch of its own, as batch norm in many layers needs.
        schedule: In which order a pipeline's stages take the parts: "gpipe", "1f1b", "interleaved" or "zero_bubble".
        recompute: Patterns of the names of modules to recompute in backward, of which the outermost match counts;
            "cheap", for the ops that cost little beside the memory of their results, alone or among the patterns;
            or "auto", for as little as `memory_limit` needs.
        logit_block: How many of a rank's tokens go through a head and its loss at a time. With None, a large head picks
            its own number, and with 0 all logits are whole.
        sync: A `Decentralized`, to average weights with peers instead of adding up gradients over `dp`.
        auto: Let the planner choose the layouts that the specs leave open, and the ZeRO stage if `zero` is 0.
        memory_limit: The most that a rank may need by `estimate`: bytes, or text such as "80GiB".
        cluster: The machines that costs are predicted for. By default, hosts of 8 H100s.
        bucket_bytes: The size of the buffers in which tensors are reduced or gathered together.
        inductor: Hand each rank's compute between its collectives to Inductor, which compiles it on the first call.
        cuda_graphs: Replay a rank's step as a CUDA graph, once its sizes have recurred.
    """

    zero: int = 0
    zero_group: int | None = None
    microbatches: int = 1
    independent_microbatches: bool = False
    schedule: str = "1f1b"
    recompute: str | Sequence[str] | None = None
    logit_block: int | None = None
    sync: Decentralized | None = None
    auto: bool = False
    memory_limit: int | str | None = None
    cluster: Cluster | None = None
    bucket_bytes: int = 16 * 2**20
    inductor: bool = False
    cuda_graphs: bool = False

    def __post_init__(self) -> None:
        if type(self.zero) is not int or not 0 <= self.zero <= 3:
            raise SpecError(f"zero is {self.zero!r}", fix="0, 1, 2 or 3")
        if self.zero_group is not None and (type(self.zero_group) is not int or self.zero_group < 1):
            raise SpecError(f"zero_group is {self.zero_group!r}", fix="a whole number of ranks from 1 up, or None")
        if self.zero_group is not None and not (self.zero or self.auto):
            raise SpecError("zero_group says how ZeRO shards, but zero is 0", fix="zero=1, 2 or 3")
        if type(self.microbatches) is not int or self.microbatches < 1:
            raise SpecError(f"microbatches is {self.microbatches!r}", fix="a whole number from 1 up")
        limits.MICROBATCHES.check(self.microbatches, "microbatches is")
        for name in ("independent_microbatches", "auto", "inductor", "cuda_graphs"):
            if type(getattr(self, name)) is not bool:
                raise SpecError(f"{name} is {getattr(self, name)!r}", fix="True or False")
        if self.schedule not in SCHEDULES:
            raise SpecError(f"schedule is {self.schedule!r}", fix=", ".join(f'"{name}"' for name in SCHEDULES))
        if self.logit_block is not None and (type(self.logit_block) is not int or self.logit_block < 0):
            fix = "a number of tokens, 0 for whole logits, or None to decide by the head's size"
            raise SpecError(f"logit_block is {self.logit_block!r}", fix=fix)
        if not isinstance(self.sync, Decentralized | None):
            raise SpecError(f"sync is {self.sync!r}", fix="ap.Decentralized(...) or None")
        if self.sync and self.cuda_graphs:
            problem = "cuda_graphs cannot replay a decentralized step, whose exchanges differ from step to step"
            raise SpecError(problem, fix="leave one of cuda_graphs and sync out")
        if self.memory_limit is not None:
            parse_bytes(self.memory_limit, "memory_limit")
        if not isinstance(self.cluster, Cluster | None):
            raise SpecError(f"cluster is {self.cluster!r}", fix="ap.Cluster(...), or ap.Cluster.load(path)")
        if type(self.bucket_bytes) is not int or self.bucket_bytes < 1:
            raise SpecError(f"bucket_bytes is {self.bucket_bytes!r}", fix="a positive number of bytes, such as 2**24")
        if isinstance(self.recompute, list):
            object.__setattr__(self, "recompute", tuple(self.recompute))
        if not isinstance(self.recompute, str | tuple | None) or not all(
            type(p) is str for p in self.recompute_patterns
        ):
            raise SpecError(
                f"recompute is {self.recompute!r}",
                fix='"cheap", "auto", or patterns of module names, such as ["*.layers.*"]',
            )
        if "auto" in self.recompute_patterns:
            raise SpecError(
                f'recompute is {list(self._recomputed)!r}, but "auto" cannot be in a list',
                why='"auto" chooses everything itself: first the cheap ops, then as few modules as memory_limit needs',
                fix='recompute="auto"; or for a module of that name, the pattern "[a]uto"',
            )

    def check_mesh(self, mesh: Mesh) -> None:
        """Raise if the mesh lacks an axis that this needs."""
        zero_needs_it = self.zero and SEQUENCE_AXIS not in mesh.names
        if (zero_needs_it or self.zero_group or self.sync) and DATA_AXIS not in mesh.names:
            what = (
                f"zero={self.zero} shards" if zero_needs_it else "sync averages" if self.sync else "zero_group shards"
            )
            raise PlanError(f'{what} over the axis "dp", which this mesh lacks', mesh=mesh, fix="Mesh(dp=...)")
        if self.zero_group and (ranks := mesh.shape[mesh.names.index(DATA_AXIS)]) % self.zero_group:
            sizes = ", ".join(str(size) for size in range(1, ranks + 1) if not ranks % size)
            problem = f'zero_group={self.zero_group} does not divide the {ranks} ranks of "dp" into equal groups'
            raise PlanError(problem, mesh=mesh, fix=f"one of {sizes}")
        if self.zero and self.sync:
            raise PlanError(
                f"zero={self.zero} and sync cannot share the axis dp",
                why="ZeRO gives each rank a shard of one model's state, but decentralized replicas each have their own",
                fix="zero=0, with tp or pp to save memory; or no sync",
            )
        if self.sync and not self.sync.hierarchical:
            self.sync.check_pairs(mesh.shape[mesh.names.index(DATA_AXIS)])

    @property
    def machines(self) -> Cluster:
        """The cluster, or else the default one."""
        return self.cluster or Cluster()

    @property
    def memory_bytes(self) -> int:
        """The limit, or else all of a device's memory."""
        return self.machines.memory if self.memory_limit is None else parse_bytes(self.memory_limit, "memory_limit")

    @property
    def recompute_patterns(self) -> Sequence[str]:
        """The patterns that the user gave."""
        return [each for each in self._recomputed if each != CHEAP]

    @property
    def recomputes_cheap(self) -> bool:
        return CHEAP in self._recomputed

    @property
    def _recomputed(self) -> Sequence[str]:
        if self.recompute == "auto":
            return ()
        return (self.recompute,) if isinstance(self.recompute, str) else self.recompute or ()
