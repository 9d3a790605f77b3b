"""Plain training scripts, and the few lines that put each on a mesh."""

import contextlib
import copy
import difflib
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import autopar as ap

ROWS, COLUMNS, FILTERS = ("tp", None), (None, "tp"), ("tp", None, None, None)

# For each port: the script, its edits, and the specs for tp. `import autopar as ap` is one more line.
PORTS = {
    "ddpm": ("ddpm", {"model = UNet()": "model = wrap(UNet())"}, {"time.0.weight": ROWS, "*.first.weight": FILTERS}),
    "dcgan": (
        "dcgan",
        {"= Generator()": "= wrap(Generator())", "= Discriminator()": "= wrap(Discriminator())"},
        {"main.0.weight": FILTERS},
    ),
    "ppo": (
        "ppo",
        {"agent = Agent()": "agent = Agent()\n    agent.actor, agent.critic = wrap(agent.actor), wrap(agent.critic)"},
        {"0.weight": ROWS, "2.weight": COLUMNS},
    ),
    "ppo as a whole": ("ppo", {"= Agent()": "= wrap(Agent())"}, {"*.0.weight": ROWS, "*.2.weight": COLUMNS}),
}
SAME_STOP = {"if kl > 0.001:": "if mean_of_ranks(kl) > 0.001:"}  # Under DDP too, ranks must take as many steps.
CHANGED_LINES = {"ddpm": 1, "dcgan": 2, "ppo": 1, "ppo as a whole": 1}


def path_of(script):
    return Path(__file__).parent / "scripts" / f"{script}.py"


def edited(script, edits):
    source = path_of(script).read_text()
    for old, new in edits.items():
        assert source.count(old) == 1
        source = source.replace(old, new)
    return source


def changed_lines(script, edits):
    before, after = (edited(script, each).splitlines() for each in ({}, edits))
    changes = difflib.SequenceMatcher(None, before, after, autojunk=False).get_opcodes()
    return sum(max(i2 - i1, j2 - j1) for kind, i1, i2, j1, j2 in changes if kind != "equal")


def mean_of_ranks(value):
    dist.all_reduce(value)
    return value / dist.get_world_size()


def saved_by(script, edits, wrap=None, seed=1):
    names = {"wrap": wrap, "mean_of_ranks": mean_of_ranks}
    exec(compile(edited(script, edits), script, "exec"), names)
    with tempfile.TemporaryFile() as file:
        names["main"](seed, file)
        file.seek(0)
        return torch.load(file)


def assert_same(saved, expected):
    torch.testing.assert_close(saved, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("port", [pytest.param("ddpm", marks=pytest.mark.long), "dcgan", "ppo", "ppo as a whole"])
def test_a_port_to_tensor_parallelism_saves_what_the_plain_script_does(port):
    script, edits, specs = PORTS[port]
    assert changed_lines(script, edits) == CHANGED_LINES[port] <= 3
    is_eager = port == "ppo as a whole"
    with pytest.warns(ap.AutoparWarning, match="never called") if is_eager else contextlib.nullcontext():
        saved = saved_by(script, edits, lambda module: ap.wrap(module, mesh=ap.Mesh(tp=2), specs=specs))
    assert_same(saved, saved_by(script, {}))


def comparable(saved):
    """DDP adds a prefix, and until its next forward only its first rank has the buffers that count."""
    if not isinstance(saved, dict):
        return saved
    kept = {str(key): each for key, each in saved.items() if ap.rank() == 0 or "running_" not in str(key)}
    return {key.replace("module.", ""): comparable(each) for key, each in kept.items()}


def beside_ddp(port):
    script, edits, _ = PORTS[port]
    stop = SAME_STOP if script == "ppo" else {}
    assert changed_lines(script, edits | stop) <= 2
    saved = [
        saved_by(
            script,
            edits | stop,
            lambda module, zero=zero: ap.wrap(module, mesh=ap.Mesh(dp=2), strategy=ap.Strategy(zero=zero)),
            seed=1 + ap.rank(),
        )
        for zero in (0, 3)
    ]
    expected = saved_by(script, PORTS[script][1] | stop, DistributedDataParallel, seed=1 + ap.rank())
    for each in saved:
        assert_same(comparable(each), comparable(expected))


def all_beside_ddp():
    for port in PORTS:
        beside_ddp(port)
    torch.manual_seed(ap.rank())  # As under DDP, a copy for a moving average starts from the first rank's weights.
    average = copy.deepcopy(ap.wrap(torch.nn.Linear(3, 3), mesh=ap.Mesh(dp=2)))
    torch.manual_seed(0)
    assert_same(average.state_dict(), torch.nn.Linear(3, 3).state_dict())


@pytest.mark.long
def test_ports_to_two_data_ranks_save_what_they_do_with_ddp():
    ap.launch(all_beside_ddp, 2)
