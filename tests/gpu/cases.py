"""One row for each strategy, and the check that holds it to plain PyTorch on the same device.

Without a GPU the same rows run on the CPU, at smaller sizes, and with CUDA graphs acted out.
"""

import contextlib
import copy
import hashlib
import logging
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar as ap
from autopar.runtime.control.world import default_device
from autopar.runtime.graphs.recording import Recording
from examples.gpt import GPT, next_token_loss
from tests.gpu import mixtures
from tests.rank.kernels import grouped_gpu
from tests.runtime.graphs import fake_graphs
from tests.support import attending_by

logging.getLogger("torch.__trace").disabled = True  # pytest would bury a failure under hundreds of its empty lines.

ON_GPU = torch.cuda.is_available()
WIDTH, LENGTH, VOCABULARY = (256, 128, 1001) if ON_GPU else (64, 4, 11)
ROWS = 19
"""Uneven on every mesh."""
DTYPES = {None: None, "bf16": torch.bfloat16, "fp16": torch.float16}
_WAIT = "called a synchronizing CUDA operation"
TOLERANCES = {None: 1e-3, "bf16": 6e-2, "fp16": 1e-2}
"""Of a tensor's norm. A term that is lost or counted twice is far beyond these."""


@dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    loss: Callable[..., torch.Tensor]
    batch: Callable[[], tuple[torch.Tensor, ...]]


def tokens():
    return tuple(torch.randint(VOCABULARY, (2, ROWS, LENGTH)))


def gpt(layers=2 if ON_GPU else 1, dropout=0.0):
    def make():
        model = GPT(VOCABULARY, WIDTH, layers, LENGTH)
        model.norm = nn.Sequential(nn.Dropout(dropout), model.norm)
        return model

    return Workload(make, next_token_loss, tokens)


def llama():
    import transformers as hf

    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "vocab_size": VOCABULARY, "num_hidden_layers": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, use_cache=False))


def convolutions(memory_format):
    def make():
        layers = [(nn.Conv2d(size, 16, 3, bias=False), nn.BatchNorm2d(16), nn.SiLU()) for size in (3, 16)]
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5)
        return nn.Sequential(*layers[0], *layers[1], *head).to(memory_format=memory_format)

    def batch():
        side = 32 if ON_GPU else 6
        return torch.randn(ROWS, 3, side, side).to(memory_format=memory_format), torch.randint(5, (ROWS,))

    return Workload(make, lambda model, x, y: F.cross_entropy(model(x), y), batch)


def recurrent():
    return nn.ModuleList([nn.LSTM(8, 32, 2, batch_first=True), nn.Linear(32, 8)])


def padded_batch():
    return torch.randn(ROWS, LENGTH, WIDTH), torch.arange(LENGTH) >= torch.randint(1, LENGTH + 1, (ROWS, 1))


def windowed(dropout, hiding=None):
    """Long enough to run in blocks, with padding on the left, where a query sees no key. `hiding` is added there."""
    length = 5000 if ON_GPU else 520

    def loss(model, x, starts):
        q, k, v = model(x).unflatten(2, (4, -1)).transpose(1, 2).split([2, 1, 1], 1)
        keys = torch.arange(length, device=x.device)
        mask = (keys <= keys[:, None]) & (keys > keys[:, None] - length // 2) & (keys >= starts.view(-1, 1, 1, 1))
        mask = mask if hiding is None else torch.where(mask, q.new_zeros(()), hiding)
        return F.scaled_dot_product_attention(q, k, v, mask, dropout, enable_gqa=True).square().mean()

    return Workload(lambda: nn.Linear(8, WIDTH), loss, lambda: (torch.randn(5, length, 8), torch.randint(300, (5,))))


def mixture(width=WIDTH, inner=WIDTH // 2, idle=()):
    """Seven experts, of which the `idle` ones get no token."""
    return Workload(
        lambda: nn.ModuleList(mixtures.Layer(width, inner) for _ in range(MIXED_LAYERS)),
        mixtures.loss,
        lambda: mixtures.batch(ROWS, LENGTH, width, idle),
    )


MIXED_LAYERS = 2
MIXTURE, ODD, IDLE = mixture(), mixture(20, 6), mixture(idle=[0, 4, 5, 6])
EXPERTS = {"*.up": ("dp", None, None)}
SMALL, DEEP = gpt(), gpt(4 if ON_GPU else 2)
LLAMA = Workload(llama, lambda model, x, y: model(input_ids=x, labels=x).loss, tokens)
LSTM = Workload(
    recurrent,
    lambda model, x, y: F.mse_loss(model[1](model[0](x)[0]), y),
    lambda: tuple(torch.randn(2, ROWS, 6 if ON_GPU else 2, 8)),
)
MASKED = Workload(
    lambda: nn.TransformerEncoderLayer(WIDTH, 4, WIDTH, 0.0, "gelu", batch_first=True, norm_first=True),
    lambda model, x, padding: model(x, src_key_padding_mask=padding).square().mean(),
    padded_batch,
)
HEADS = {"*.attn.q.weight": ("tp", None), "*.mlp.up.weight": ("tp", None)}
TABLES = {"tokens.weight": ("tp", None), "head.weight": ("tp", None)}
LLAMA_HEADS = {"*.q_proj.weight": ("tp", None), "*.up_proj.weight": ("tp", None)}
TP, PP, CP = {"tp": 2}, {"pp": 2}, {"cp": 2}


def sgd(params):
    return torch.optim.SGD(params, lr=0.1, momentum=0.5)


def adamw(params):
    """With the usual `eps`, Adam would turn the rounding of a gradient near 0 into a whole step."""
    return torch.optim.AdamW(params, lr=1e-3, eps=1e-3, fused=True)


def rmsprop(params):
    """No graph can record its update, which so runs from Python between two."""
    return torch.optim.RMSprop(params, lr=1e-3, eps=1e-2)


@dataclass(frozen=True)
class Case:
    workload: Workload
    axes: dict = field(default_factory=dict)
    """Beside `dp`, which takes the other ranks."""
    specs: dict = field(default_factory=dict)
    strategy: dict = field(default_factory=dict)
    precision: str | None = None
    clip_norm: float | None = None
    optimizer: Callable = sgd
    draws: bool = False
    """Draws are not eager's stream, so such a case is held to autopar on one rank."""
    calls: tuple[str, ...] = ("all_reduce",)
    """Kinds of collective that rank 0 must call. Replicating everything would be exact too."""
    slack: float = 1
    """Widens the tolerance, where gradients are small differences of large sums."""
    starts_as: str | None = None
    """The case that takes the first half of the steps, and hands over by a checkpoint."""
    way: str | None = None
    """How attention must meet keys that `cp` cuts, whatever the cost model would pick."""
    waits: int = 0
    """How often a rank's host reads its experts' counts in a step. Forward needs them, so backward adds none."""

    @property
    def compiles(self):
        """Then it has only one plan and one shape of shard, as each takes Inductor many seconds."""
        return self.strategy.get("inductor", False)

    @property
    def replays(self):
        return self.strategy.get("cuda_graphs", False)


GRAPHS = {"cuda_graphs": True}
COMPILED_GRAPHS = {"inductor": True, "cuda_graphs": ON_GPU}
"""A graph that is only acted out does not see Inductor's kernels."""
SHARDED, STAGED, RING = ("reduce_scatter", "all_gather"), ("send", "recv"), ("ring",)
TRAVELS = {"calls": ("all_to_all",), "waits": MIXED_LAYERS}
CASES = {
    "dp": Case(SMALL),
    "tp": Case(SMALL, TP, HEADS),
    "vocabulary": Case(SMALL, TP, HEADS | TABLES),
    "sequence": Case(SMALL, {"cp": 2}, {"batch.*": ("dp", "cp")}, calls=("all_gather",), way="gather"),
    "ring-bf16": Case(LLAMA, CP, precision="bf16", calls=RING, way="ring"),
    "ring-pp": Case(DEEP, CP | PP, strategy={"microbatches": 2, "zero": 3}, calls=(*RING, *STAGED), way="ring"),
    "heads-bf16": Case(LLAMA, CP, precision="bf16", calls=("all_to_all",), way="heads"),
    "zero1": Case(SMALL, strategy={"zero": 1}, optimizer=adamw, calls=SHARDED),
    "zero2-clip": Case(SMALL, strategy={"zero": 2, "bucket_bytes": 2**14}, clip_norm=0.05, calls=SHARDED),
    "zero3-bf16": Case(SMALL, strategy={"zero": 3}, precision="bf16", calls=SHARDED),
    "zero_group": Case(SMALL, strategy={"zero": 3, "zero_group": 2}, clip_norm=0.05, calls=SHARDED),
    "microbatches": Case(SMALL, strategy={"microbatches": 3}),
    **{
        f"pp-{name}": Case(DEEP, PP, strategy={"microbatches": 4, "schedule": name}, calls=STAGED)
        for name in ("gpipe", "1f1b", "interleaved", "zero_bubble")
    },
    "pp-tp": Case(DEEP, PP | TP, HEADS, {"microbatches": 2}, clip_norm=0.05, calls=(*STAGED, "all_reduce")),
    "recompute": Case(SMALL, TP, HEADS, {"recompute": "blocks.*"}),
    "cheap": Case(SMALL, TP, HEADS, {"recompute": "cheap"}, precision="bf16"),
    "fp16": Case(SMALL, TP, HEADS, precision="fp16", clip_norm=0.05),
    "logits-bf16": Case(SMALL, TP, HEADS | TABLES, {"logit_block": 8}, precision="bf16"),
    "dropout": Case(gpt(dropout=0.3), TP, HEADS, draws=True),
    "window": Case(windowed(0.0), CP, calls=RING, way="ring"),
    "window-additive": Case(windowed(0.0, -1e4), CP, calls=RING, way="ring"),
    "window-dropout-ring": Case(windowed(0.2), CP, draws=True, calls=RING, way="ring"),
    "window-dropout": Case(windowed(0.2), draws=True),
    "convolutions": Case(convolutions(torch.contiguous_format)),
    "channels_last-bf16": Case(convolutions(torch.channels_last), precision="bf16", slack=3),
    "lstm": Case(LSTM),
    "masked": Case(MASKED, TP, {"linear1.weight": ("tp", None)}),
    "llama-bf16": Case(LLAMA, TP, LLAMA_HEADS, precision="bf16"),
    "experts-bf16": Case(IDLE, precision="bf16"),
    "experts": Case(IDLE, waits=MIXED_LAYERS),
    "experts-odd-bf16": Case(ODD, precision="bf16", waits=MIXED_LAYERS),
    "experts-cut": Case(MIXTURE, specs=EXPERTS, **TRAVELS),
    "experts-cut-idle-bf16": Case(IDLE, specs=EXPERTS, precision="bf16", **TRAVELS),
    "experts-cut-odd-bf16": Case(ODD, specs=EXPERTS, precision="bf16", **TRAVELS),
    "experts-cut-tp-bf16": Case(MIXTURE, TP, {"*.up": (("dp", "tp"), None, None)}, {"zero": 3}, "bf16", **TRAVELS),
    "checkpoint": Case(SMALL, TP, HEADS, optimizer=adamw, starts_as="zero1"),
    "inductor": Case(gpt(1), TP, HEADS, {"inductor": True}),
    "graphs-tp-dropout": Case(gpt(dropout=0.3), TP, HEADS, GRAPHS, optimizer=adamw, draws=True),
    "graphs-zero3-clip": Case(SMALL, strategy=GRAPHS | {"zero": 3}, clip_norm=0.05, optimizer=adamw, calls=SHARDED),
    "graphs-pp": Case(DEEP, PP, strategy=GRAPHS | {"microbatches": 3}, calls=STAGED),
    "graphs-ring": Case(SMALL, CP, strategy=GRAPHS, calls=RING, way="ring"),
    "graphs-fp16": Case(SMALL, strategy=GRAPHS, precision="fp16"),
    "graphs-rmsprop": Case(convolutions(torch.contiguous_format), strategy=GRAPHS | {"zero": 1}, optimizer=rmsprop),
    "graphs-experts-bf16": Case(IDLE, strategy=GRAPHS | {"zero": 3}, precision="bf16", calls=SHARDED),
    "graphs-lstm": Case(LSTM, strategy=GRAPHS),
    "graphs-inductor-dropout": Case(gpt(1, dropout=0.3), strategy=COMPILED_GRAPHS, draws=True),
    "everything": Case(
        LLAMA,
        strategy=COMPILED_GRAPHS | {"zero": 3, "recompute": "cheap"},
        precision="bf16",
        clip_norm=0.05,
        calls=SHARDED,
    ),
}


def rows(names=CASES, quick=CASES):
    """For `parametrize`. On a CPU, every run has time only for the `quick` ones that need no compiler."""
    slow = set() if ON_GPU else {name for name in names if CASES[name].compiles or name not in quick}
    return [pytest.param(name, marks=[pytest.mark.long] if name in slow else []) for name in names]


def fits(case, ranks):
    return ranks % math.prod(case.axes.values()) == 0


@contextlib.contextmanager
def no_host_waits():
    """On a GPU, whatever makes the host wait for it raises."""
    if not ON_GPU:
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextlib.contextmanager
def host_waits(expected):
    """On a GPU, all that make the host wait count. On a CPU, only the lists that are read from a tensor do.

    Some of a CPU's own kernels read such lists, so it counts nothing where none is expected.
    """
    if not expected:
        with no_host_waits():
            yield
        return
    with warnings.catch_warnings(record=True) as caught, pytest.MonkeyPatch.context() as patch:
        warnings.simplefilter("always")
        if ON_GPU:
            torch.cuda.set_sync_debug_mode("warn")
        else:
            tolist = torch.Tensor.tolist
            patch.setattr(torch.Tensor, "tolist", lambda x: warnings.warn(_WAIT, stacklevel=2) or tolist(x))
        try:
            yield
        finally:
            if ON_GPU:
                torch.cuda.set_sync_debug_mode("default")
    waits = [f"{each.filename}:{each.lineno}" for each in caught if _WAIT in str(each.message)]
    assert len(waits) == expected, waits


@contextlib.contextmanager
def grouped_kernel():
    """A CPU plays the GPU's."""
    with pytest.MonkeyPatch.context() as patch:
        if not ON_GPU:
            grouped_gpu.install(patch)
        yield


@contextlib.contextmanager
def counting_replays():
    replays, replay = [], Recording.replay
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Recording, "replay", lambda self: replays.append(id(self)) or replay(self))
        if not ON_GPU:
            fake_graphs.install(patch)
        yield replays


class Trainer:
    """A model, and a rate that changes at every step. Subclasses say how to take a step."""

    def __init__(self, case, model):
        self.case, self.model = case, copy.deepcopy(model)
        self.optimizer = case.optimizer(self.model.parameters())
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.7)

    def train(self, batches):
        """Everything that is compared."""
        found = {"gradients": {} if self.case.compiles else self.gradients(batches[0]), "losses": {}, "norms": {}}
        for index, batch in enumerate(batches):
            found["losses"][index], norm = self.step(batch)
            found["norms"] |= {index: norm.clone()} if self.case.clip_norm else {}
            self.schedule.step()
        return found | {"state": self.state()}


class Plain(Trainer):
    def backward(self, batch):
        precision, scale = self.case.precision, 1024 if self.case.precision == "fp16" else 1
        self.optimizer.zero_grad()
        with torch.autocast(batch[0].device.type, DTYPES[precision], enabled=bool(precision)):
            loss = self.case.workload.loss(self.model, *batch)
        (loss * scale).backward()
        for param in self.model.parameters():
            param.grad /= scale
        return loss.detach()

    def gradients(self, batch):
        self.backward(batch)
        return {name: param.grad.clone() for name, param in self.model.named_parameters()}

    def step(self, batch):
        loss = self.backward(batch)
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), self.case.clip_norm or math.inf)
        self.optimizer.step()
        return loss, norm

    def state(self):
        return self.model.state_dict()


class Parallel(Trainer):
    def __init__(self, case, model, ranks, backend, alone=False):
        """One that is `alone` has no mesh and no strategy."""
        super().__init__(case, model)
        case = replace(case, axes={}, specs={}, strategy={}) if alone else case
        mesh = ap.Mesh(dp=ranks // math.prod(case.axes.values()), **case.axes)
        options = {"specs": case.specs, "strategy": ap.Strategy(**case.strategy), "optimizer": self.optimizer}
        options |= {"precision": case.precision, "clip_norm": case.clip_norm, "backend": backend, "timeout": 120}
        own = self.model
        torch.manual_seed(1)  # The seed of the draws.
        self.program = ap.parallelize(lambda *batch: case.workload.loss(own, *batch), None, own, mesh=mesh, **options)

    def gradients(self, batch):
        return self.program.value_and_grad(*batch)[1]

    def step(self, batch):
        return self.program.step(*batch), self.program.grad_norm

    def state(self):
        return self.program.state_dict()


def prepare(case):
    """A model and batches on this rank's device, the same on every rank."""
    torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(0)
    device = default_device()
    if ON_GPU:
        torch.cuda.set_device(device)
    model = case.workload.model().to(device)
    rows, steps = 16 if case.compiles else ROWS, 6 if ON_GPU or case.replays else 2
    return model, [tuple(each[:rows].to(device) for each in case.workload.batch()) for _ in range(steps)]


def differences(actual, expected, start, tolerance):
    """What is too far off. Of the state, the change is compared, which is far smaller than the weights are."""
    found = []
    for topic, wanted in expected.items():
        assert actual[topic].keys() == wanted.keys()
        base = {name: start[name].double().cpu() if topic == "state" else torch.zeros(()) for name in wanted}
        sizes = {name: (value.double().cpu() - base[name]).norm() for name, value in wanted.items()}
        # Some gradients are 0 but for rounding, as that of the keys' bias is.
        floor = torch.stack(list(sizes.values())).median() / 10 if sizes else 0
        for name, value in wanted.items():
            error = (actual[topic][name].double().cpu() - value.double().cpu()).norm()
            if not error <= tolerance * (sizes[name] + floor) + 1e-6 * base[name].norm():
                found.append(f"{topic} {name}: off by {error:.3g}, of {sizes[name]:.3g}")
    return found


@dataclass
class Outcome:
    differences: list[str]
    digest: str
    """Of the losses and the state, as this process has them."""
    take_steady_steps: Callable[[], None]


@grouped_kernel()
def run(name, ranks, backend, folder):
    case = CASES[name]
    model, batches = prepare(case)
    with warnings.catch_warnings(), counting_replays() as replays, attending_by(case.way):
        warnings.filterwarnings("ignore", "nothing is cut|.*share a GPU", ap.AutoparWarning)
        plain = Parallel(case, model, 1, "local", alone=True) if case.draws else Plain(case, model)
        parallel, done = Parallel(case, model, ranks, backend), len(batches) // 2 if case.starts_as else 0
        if case.starts_as:
            earlier = Parallel(CASES[case.starts_as], model, ranks, backend)
            for trainer in (plain, earlier):
                trainer.train(batches[:done])
            earlier.program.save(folder / name)
            parallel.program.load(folder / name)
        expected, actual = plain.train(batches[done:]), parallel.train(batches[done:])
    found = differences(actual, expected, model.state_dict(), TOLERANCES[case.precision] * case.slack)
    called = {record.kind for record in parallel.program.collectives(0)}
    found += [f"rank 0 calls no {kind}" for kind in case.calls if kind not in called]
    if case.replays and (len(replays) < 3 or len(set(replays)) > 1):
        found.append(f"{len(replays)} steps were replays, of {len(set(replays))} recordings")
    values = [*actual["losses"].values(), *actual["state"].values()]
    digest = hashlib.sha256(b"".join(each.double().cpu().contiguous().numpy().tobytes() for each in values))

    @grouped_kernel()
    def take_steady_steps():
        parallel.step(batches[0])
        with host_waits(2 * case.waits * (ranks if backend == "local" else 1)):
            for batch in batches[:2]:
                parallel.step(batch)
                parallel.schedule.step()

    return Outcome(found, digest.hexdigest(), take_steady_steps)
