import torch
from torch import nn

import autopar as ap
from tests.support import assert_matches_one_device, parallelized, randn

SPECS = {"up.weight": ("tp", None)}


def mlp(names=("up", "down")):
    model = nn.Sequential()
    for name, module in zip([names[0], "act", names[1]], [nn.Linear(4, 7, False), nn.ReLU(), nn.Linear(7, 4, False)]):
        model.add_module(name, module)
    return model.double()


def total(model, x):
    return model(x).sum()


def test_code_carries_module_names_local_shapes_and_reasons():
    module = parallelized(mlp(), total, ap.Mesh(tp=2), SPECS, inputs=(randn(5, 4),)).graph(1)
    statements = [line.split(";")[0].strip() for line in module.code.splitlines() if line.strip()]
    assert [line for line in statements if not line.startswith("#")][1:4] == [
        "up = batch_0 @ up_weight.t()",
        "act = up.relu()",
        "down = act @ down_weight.t()",
    ]
    shapes = {node.name: node.meta["val"].shape for node in module.graph.nodes if node.name in ("up", "up_weight")}
    assert shapes == {"up_weight": (3, 4), "up": (5, 3)}
    assert any(line.startswith("# sum gives a partial sum") for line in statements), module.code


def test_every_value_is_freed_at_its_last_use():
    code = parallelized(mlp(), total, ap.Mesh(tp=2), SPECS, inputs=(randn(5, 4),)).graph(0).code
    assert "act = up.relu();  del up" in code


def test_names_stay_text():
    model = mlp(("import os\nraise SystemExit #", "torch"))
    program = assert_matches_one_device(model, total, [(randn(5, 4),)], ap.Mesh(dp=2))
    assert not any(line.lstrip().startswith("raise") for line in program.graph(0).code.splitlines())


def test_the_startup_graph_takes_a_ranks_part():
    model = mlp()
    program = parallelized(model, total, ap.Mesh(tp=2), SPECS, inputs=(randn(5, 4),))
    shards = program.startup_graph(1)(model.up.weight, model.down.weight)
    torch.testing.assert_close(
        dict(shards), {"up.weight": model.up.weight[4:], "down.weight": model.down.weight[:, 4:]}
    )


def test_long_statements_are_wrapped():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(12))).double()
    options = {"strategy": ap.Strategy(zero=2), "clip_norm": 1.0}
    program = assert_matches_one_device(model, total, [(randn(5, 4),)], ap.Mesh(dp=2), **options)
    assert max(map(len, program.graph(0).code.splitlines())) <= 125
