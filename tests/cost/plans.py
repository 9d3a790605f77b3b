"""A stack of equal linear layers, whose costs can be worked out by hand."""

import torch
from torch import nn

import autopar as ap

WIDTH, LAYERS, ROWS = 64, 4, 32
WEIGHT_BYTES = LAYERS * WIDTH * WIDTH * 4
PRODUCT = 2 * ROWS * WIDTH * WIDTH
RATES = ("half_flops", "single_flops", "memory_bandwidth", "function_rate", "host_bandwidth", "network_bandwidth")
DELAYS = ("op_seconds", "kernel_seconds", "call_seconds", "host_latency", "network_latency")


def only(**costs):
    """A cluster on which all else is free."""
    return ap.Cluster(**(dict.fromkeys(RATES, 1e30) | dict.fromkeys(DELAYS, 0) | costs))


def planned(mesh, specs=None, optimizer=torch.optim.AdamW, rows=ROWS, **strategy):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.Tanh()) for _ in range(LAYERS)))
        batch = torch.empty(rows, WIDTH)
    program = ap.parallelize(
        lambda x: model(x).sum(),
        None,
        model,
        mesh=ap.Mesh(**mesh),
        specs=specs,
        inputs=(batch,),
        strategy=ap.Strategy(**strategy),
        optimizer=optimizer and optimizer(model.parameters()),
    )
    return program._plan("the test")
