"""A quick model of a step's time and memory that is linear in the amounts. It only picks what is worth compiling."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from autopar.cost.links import collective_cost
from autopar.ir.cluster import Cluster
from autopar.layout import SEQUENCE_AXIS, Mesh
from autopar.layout.mesh import PIPELINE_AXIS, axis_size, batch_axes
from autopar.planner.terms import Quantity

_BUBBLE = {"gpipe": 1, "1f1b": 1, "interleaved": 1 / 2, "zero_bubble": 1 / 2}
_ACTIVATIONS_HELD = {"gpipe": np.inf, "1f1b": 1, "interleaved": 1.5, "zero_bubble": 1.1}
"""Both as multiples of 1F1B's."""

_NEVER_HIDDEN = 0.1
"""The part of the gradients' traffic that starts too late to overlap."""
_UNEVENNESS = 0.3
"""The part of a layer by which the slowest stage is longer, or waits for the large values of a cut within a layer."""
_PASSES_PER_MICROBATCH, _PASSES_TO_GATHER = 5, 4
"""Over a weight: to read it twice and add up its gradient; and to put its shards together and cast them."""
_ONE = np.eye(len(Quantity))
"""`_ONE[amount]` stands for that amount in a formula, so the formula gives a row of weights and not a number."""


@dataclass(frozen=True)
class Setting:
    """The parts of a strategy that the planner may choose."""

    zero: int
    microbatches: int
    schedule: str

    @property
    def stages_per_rank(self) -> int:
        return 2 if self.schedule == "interleaved" else 1

    def differences(self, other: Setting) -> int:
        return sum(value != getattr(other, name) for name, value in vars(self).items())


class Forecast:
    def __init__(
        self,
        mesh: Mesh,
        cluster: Cluster,
        layers: int,
        state_copies: float,
        zero_group: int | None,
        logit_blocks: float = 1,
        swept: float = 0,
    ) -> None:
        """`swept` is the part of forward that leads to a total which microbatches wait for."""
        self._logit_blocks, self._swept = logit_blocks, swept
        self._cluster, self._layers, self._state_copies = cluster, max(1, layers), state_copies
        axes = [mesh.names[axis] for axis in batch_axes(mesh)]
        self._stages, self._replicas = axis_size(mesh, PIPELINE_AXIS), math.prod(axis_size(mesh, each) for each in axes)
        self._sharers = zero_group * axis_size(mesh, SEQUENCE_AXIS) if zero_group else self._replicas
        # Seconds for each byte.
        self._gather = collective_cost("all_gather", axes, mesh, cluster)[1] if self._replicas > 1 else 0
        self._send = collective_cost("send", [PIPELINE_AXIS], mesh, cluster)[1] if self._stages > 1 else 0

    def seconds(self, setting: Setting, recomputed: float) -> np.ndarray:
        """Rows of weights for the amounts. A step takes the largest sum: it is bound by compute, launches or a link."""
        stages, count, zero, cluster = self._stages, setting.microbatches, setting.zero, self._cluster
        twice = self._twice(setting)
        work = _ONE[Quantity.FORWARD] * (1 + recomputed + twice) + _ONE[Quantity.BACKWARD]
        calls = _ONE[Quantity.PER_CALL] * count * (1 + (recomputed + twice) / 3) / stages
        # A GPU works beside its host, so the launches are a bound of their own.
        on_device = cluster.kernel_seconds / (cluster.op_seconds or 1) if cluster.asynchronous else 1
        work = work / stages + calls * on_device
        again = _PASSES_PER_MICROBATCH * (count - 1) + _PASSES_TO_GATHER * count * (zero == 3) * (1 + twice / 2)
        again += twice * count
        work = work + _ONE[Quantity.TRAINED] * again / stages / cluster.memory_bandwidth
        sends = _ONE[Quantity.KEPT] / self._layers * self._send * (2 + twice) * setting.stages_per_rank
        waiting = sends + (work + sends) * (stages - 1) / count * _BUBBLE[setting.schedule]
        unevenness = _UNEVENNESS * (stages - 1) / self._layers / setting.stages_per_rank
        waiting = waiting + work * unevenness
        update = self._held(Quantity.TRAINED, zero > 0) * (3 + 2 * self._state_copies) / cluster.memory_bandwidth
        update = update + self._on_first_stage(Quantity.SHARDABLE_TRAINED) * self._gather * (zero in (1, 2))
        traffic, first = self._traffic(setting)
        # Stages 2 and 3 hold few buckets at a time, and so wait more often.
        never_hidden = first + (traffic - first) * _NEVER_HIDDEN * max(1, zero)
        backward = 1 / 3 if setting.schedule == "zero_bubble" else 2 / 3
        # The compute behind which that traffic can hide.
        window = work * (1 if zero == 3 else backward if zero == 2 else backward / count)
        exposed = [traffic - hidden * cluster.overlap for hidden in (traffic - never_hidden, window)]
        bounds = [work, calls] if cluster.asynchronous else [work]
        rows = [bound + each for bound in bounds for each in exposed]
        rows += [_ONE[Quantity.HEAVIEST]] if stages > 1 else []
        return np.array(rows) + waiting + update

    def bytes(self, setting: Setting, recomputed: float) -> np.ndarray:
        """Rows again: the peak is at the end of forward, or at the end of backward."""
        stages, count, zero = self._stages, setting.microbatches, setting.zero
        state = self._held(Quantity.WEIGHTS, zero > 2) + self._held(Quantity.TRAINED, zero > 0) * self._state_copies
        state = state + _ONE[Quantity.SHARDABLE_TRAINED] / self._layers * max(0, zero - 1)
        gradients = self._held(Quantity.TRAINED, zero > 1)
        casts = _ONE[Quantity.CASTS] - _ONE[Quantity.SHARDABLE_CASTS] * (zero == 3)
        casts = casts / stages * (1 - recomputed * (count == 1))
        held = 1 if stages == 1 else min(count, stages * _ACTIVATIONS_HELD[setting.schedule])
        saved = (_ONE[Quantity.SAVED] * (1 - recomputed) + _ONE[Quantity.KEPT] * recomputed) * held / stages
        passing = _ONE[Quantity.PASSING] + _ONE[Quantity.SAVED] / self._layers * recomputed
        has_buckets = zero == 0 and self._replicas > 1
        forward = casts + (saved + passing) / count + gradients * (count > 1 or has_buckets)
        forward = forward + _ONE[Quantity.LOGITS] / max(count, self._logit_blocks / self._replicas)
        return state + np.array([forward, gradients + _ONE[Quantity.SHARDABLE_FIRST] * (zero > 1)])

    def _twice(self, setting: Setting) -> float:
        """The part of forward that a sweep runs once more. GPipe's keeps its values."""
        is_kept = self._stages > 1 and setting.schedule == "gpipe"
        return self._swept if setting.microbatches > 1 and not is_kept else 0

    def _traffic(self, setting: Setting) -> tuple[np.ndarray, np.ndarray]:
        """The seconds of the gradients' and stage 3's collectives, and those of the first weight among them."""
        zero, calls = setting.zero, setting.microbatches if setting.zero > 1 else 1
        first = _ONE[Quantity.SHARDABLE_FIRST] * self._gather * calls
        traffic = _ONE[Quantity.SCATTER if zero else Quantity.REDUCTION] * calls
        # A float32 weight that is cast travels in half.
        gathered = _ONE[Quantity.SHARDABLE_WEIGHTS] - _ONE[Quantity.SHARDABLE_CASTS]
        traffic = traffic + gathered * self._gather * (2 + self._twice(setting)) * calls * (zero == 3)
        first = first * (1 if zero in (1, 2) else 2)
        return (traffic + first * (self._stages - 1)) / self._stages, first

    def _on_first_stage(self, amount: Quantity) -> np.ndarray:
        """Stages are balanced by work, and an embedding is none, so the first stage has it on top of its share."""
        return (_ONE[amount] + _ONE[Quantity.SHARDABLE_FIRST] * (self._stages - 1)) / self._stages

    def _held(self, amount: Quantity, is_sharded: bool) -> np.ndarray:
        shardable = Quantity.SHARDABLE_WEIGHTS if amount == Quantity.WEIGHTS else Quantity.SHARDABLE_TRAINED
        return self._on_first_stage(amount) - self._on_first_stage(shardable) * (1 - 1 / self._sharers) * is_sharded
