"""What the GPU benchmark runs, and what it finds. It needs no torch, so the leading process starts at once."""

from dataclasses import dataclass, field
from typing import NamedTuple

RANKS = 8


class Workload(NamedTuple):
    title: str
    gibibytes: int
    """What to reserve on the GPU for a process that runs it."""
    mesh_axis: str | None = None
    """The axis of which it is one rank. "ep" is `dp` with the experts cut on it."""

    @property
    def has_peers(self) -> bool:
        """torch's context parallelism is experimental. Cut experts cannot read their counts from a fake group."""
        return self.mesh_axis not in ("cp", "ep")

    @property
    def tool(self) -> str:
        return {"dp": "FSDP2, ", "tp": "DTensor, "}.get(self.mesh_axis or "", "")


WORKLOADS = {
    "llama": Workload("Llama layers of width 2,048", 16),
    "resnet": Workload("ResNet-50", 10),
    "small": Workload("a small, launch-bound Llama", 3),
    "zero3": Workload(f"one rank of Llama-3 8B's layers on dp={RANKS} with ZeRO-3", 14, "dp"),
    "tp": Workload(f"one rank of Llama-3 8B's layers on tp={RANKS}", 9, "tp"),
    "gpt2": Workload("GPT-2 with its dropout", 16),
    "window": Workload("Mistral layers at 8,192 tokens, with a window of 1,024 and padding", 12),
    "logits": Workload("a Llama with 128,256 classes at 8,192 tokens", 24),
    "cp": Workload(f"one rank of Llama-3 8B's layers on cp={RANKS}, with 8,192 tokens a rank", 24, "cp"),
    "experts": Workload("Qwen3-30B-A3B's layers, with all 128 experts", 20),
    "ep": Workload(f"one rank of Qwen3-30B-A3B's layers, with the experts cut on dp={RANKS}", 10, "ep"),
}


class Contender(NamedTuple):
    label: str
    is_autopar: bool
    compiles: bool = False
    graphs: bool = False


CONTENDERS = {
    "eager": Contender("eager", False),
    "compile": Contender("torch.compile", False, compiles=True),
    "compile-graphs": Contender("torch.compile, reduce-overhead", False, compiles=True, graphs=True),
    "autopar": Contender("autopar", True),
    "autopar-graphs": Contender("autopar, cuda_graphs", True, graphs=True),
    "inductor": Contender("autopar, inductor", True, compiles=True),
    "inductor-graphs": Contender("autopar, inductor, cuda_graphs", True, compiles=True, graphs=True),
}


class Row(NamedTuple):
    workload: str
    contender: str

    def __str__(self) -> str:
        return f"{self.workload}/{self.contender}"

    def can_run(self, device: str) -> bool:
        """CUDA graphs need CUDA. Cut experts need the host, as does a peer between the blocks that it compiles."""
        contender = CONTENDERS[self.contender]
        is_by_block = WORKLOADS[self.workload].mesh_axis and not contender.is_autopar
        exists = contender.is_autopar or WORKLOADS[self.workload].has_peers
        can_be_captured = device == "cuda" and not is_by_block and WORKLOADS[self.workload].mesh_axis != "ep"
        return exists and (can_be_captured or not contender.graphs)


@dataclass(frozen=True)
class Settings:
    device: str
    tiny: bool
    seconds: float
    """About how long a row is timed."""
    backend: str = "inductor"
    cluster: str | None = None
    recompute: str | None = None
    profiles: str | None = None
    """The folder for each row's table of kernels."""


@dataclass
class Outcome:
    """Of one row."""

    failure: str | None = None
    step_seconds: float = 0.0
    peak_bytes: int = 0
    workspace_bytes: int = 0
    """The part of the peak that cuBLAS keeps for itself, and that no estimate counts."""
    first_seconds: float = 0.0
    is_cold: bool = True
    """Whether its first call found no code that an earlier row had compiled."""
    losses: list[float] = field(default_factory=list)
    predicted_seconds: float = 0.0
    predicted_bytes: int = 0
    machine: str = ""

    @property
    def tensor_bytes(self) -> int:
        return self.peak_bytes - self.workspace_bytes
