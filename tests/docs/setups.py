"""What some sections of the docs need beyond the prelude.

Each function gets the section's globals, yields while it runs, and then calls what the section only defined.
"""

import contextlib
import signal
import sys
from collections import OrderedDict
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn

import autopar as ap
from autopar.ir.text import as_text
from autopar.passes.driver import PASSES
from autopar.passes.sharding.partition import partition_ops
from autopar.rules.rule import RULES
from tests.passes.graphs import after
from tests.rules.harness import assert_promises_hold
from tests.support import Tensors, assert_matches_one_device, randn

SETUPS = {}


def setup(name):
    return lambda function: SETUPS.setdefault(name, contextlib.contextmanager(function))


def use_hugging_face(scope, model, specs):
    scope.update(model=model, config=model.config, specs=specs, optimizer=torch.optim.AdamW(model.parameters()))
    scope["loss"] = lambda x, y: scope["model"](x, labels=y).loss


@setup("checkpoints.md#checkpoints")
def an_earlier_run(scope):
    scope["program"].save("latest", {"schedule": scope["schedule"].state_dict()})
    yield


@setup("checkpoints.md#saving-on-a-signal")
def a_signal(scope):
    yield
    signal.raise_signal(signal.SIGUSR1)
    with contextlib.suppress(SystemExit):
        scope["program"].step(scope["x"], scope["y"])
    assert "schedule" in scope["program"].load("checkpoint")


@setup("checkpoints.md#starting-from-weights")
def a_downloaded_gpt2(scope):
    from tests.models.families import GPT2_SPECS, gpt2

    use_hugging_face(scope, gpt2(), GPT2_SPECS)
    scope["model"].save_pretrained("downloads/gpt2")
    scope["GPT2LMHeadModel"] = type(scope["model"])
    yield


@setup("training.md#a-model-that-is-larger-than-a-ranks-memory")
def a_downloaded_llama(scope):
    from transformers import AutoModelForCausalLM

    from tests.models.families import llama

    use_hugging_face(scope, llama(), None)
    scope["model"].save_pretrained("downloads/llama")
    scope.update(AutoModelForCausalLM=AutoModelForCausalLM, pretrained=True)
    yield
    with torch.device("meta"):
        scope["model"] = AutoModelForCausalLM.from_config(scope["config"])
    assert ap.parallelize(scope["loss"], scope["from_scratch"], scope["model"]).evaluate(scope["x"], scope["y"]) > 0


@setup("models.md#other-strategies")
def a_llama(scope):
    from tests.models.families import LLAMA_SPECS, llama

    use_hugging_face(scope, llama(), LLAMA_SPECS)
    yield
    program = ap.parallelize(scope["loss"], None, scope["model"], specs=LLAMA_SPECS, mesh=scope["mesh"])
    assert "reduce_scatter" in {record.kind for record in program.compile(scope["x"], scope["y"]).collectives(0)}


@setup("costs.md#formulas")
def an_estimate(scope):
    scope["estimate"] = scope["program"].compile(scope["x"], scope["y"]).estimate()
    yield


@setup("data.md#shard_loader")
def a_dataset(scope):
    scope["dataset"] = [{"x": x, "y": y} for x, y in zip(scope["x"], scope["y"])]
    yield


@setup("data.md#streams")
def a_text_file(scope):
    with open("train.txt", "w") as file:
        file.write("a line\n" * 40)
    yield
    assert [len(batch) for batch in scope["loader"]] == [32, 8]


@setup("data.md#aplocal")
def a_stream(scope):
    scope["my_stream"] = SimpleNamespace(shard=lambda count, index: list(scope["loader"])[index::count])
    yield


@setup("data.md#rows-of-different-lengths")
def a_tokenizer(scope):
    rows = [dict.fromkeys(["input_ids", "attention_mask", "labels"], x) for x in scope["x"]]
    scope.update(tokenizer=SimpleNamespace(pad_token_id=0), loader=scope["DataLoader"](rows, 4), batch=scope["x"])
    yield
    assert len(list(scope["loader"])) == 2


@setup("data.md#resuming")
def a_sharded_loader(scope):
    scope.update(loader=scope["program"].shard_loader(scope["loader"]), epoch=0, epochs=1)
    yield


@setup("export.md#your-own-loop")
def an_export_for_one_rank(scope):
    inputs = scope["x"], scope["y"]
    ap.parallelize(
        scope["loss"], None, scope["model"], optimizer=torch.optim.AdamW(scope["model"].parameters()), inputs=inputs
    ).export("exported")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with mock.patch.object(sys, "path", [".", *sys.path]):
            yield
    finally:
        dist.destroy_process_group()
        sys.path_importer_cache.pop(".", None)
        for name in [name for name in sys.modules if name.partition(".")[0] == "exported"]:
            del sys.modules[name]


@setup("pipelines.md#independent-microbatches")
def a_plain_batch(scope):
    scope.update(batch=scope["x"], microbatches=3, loss=lambda part: scope["model"](part).mean())
    yield


@setup("pipelines.md#stages")
def two_halves(scope):
    model = scope["model"] = nn.Sequential(OrderedDict(encoder=nn.Linear(4, 4), decoder=nn.Linear(4, 4)))
    yield
    program = ap.parallelize(lambda x: model(x).sum(), None, model, mesh=ap.Mesh(pp=2), inputs=(torch.ones(2, 4),))
    assert program.local_shape("decoder.weight", 0) is None


@setup("sharding.md#custom-ops")
def two_custom_ops(scope):
    @torch.library.custom_op("mine::product", mutates_args=())
    def product(a: Tensor, b: Tensor) -> Tensor:
        return a @ b

    @torch.library.custom_op("mine::normalise", mutates_args=())
    def normalise(x: Tensor, gain: Tensor) -> Tensor:
        return x / x.norm(dim=-1, keepdim=True) * gain

    product.register_fake(lambda a, b: a @ b)
    normalise.register_fake(lambda x, gain: x * gain)
    with mock.patch.dict(RULES):
        yield
        w, gain = torch.randn(4, 6), torch.randn(6)
        program = ap.parallelize(lambda x: normalise(product(x, w), gain).sum(), None, {"w": w}, mesh=ap.Mesh(dp=2))
        assert program.verify(torch.randn(8, 4)) and not program.compile(torch.randn(8, 4)).fallbacks()


@setup("contributing.md#add-a-rule")
def a_passing_rule(scope):
    assert torch.ops.aten.linalg_cross.default not in RULES, "the page needs another op that has no rule"
    with mock.patch.dict(RULES):
        yield
        for sample in scope["SAMPLES"]:
            assert_promises_hold(sample)


@setup("contributing.md#add-a-pass")
def a_listed_pass(scope):
    def cancel_negations(graph):
        return scope["cancel_negations"](graph)

    PASSES.insert(1, cancel_negations)
    try:
        yield
        for test in [value for name, value in scope.items() if name.startswith("test_")]:
            test()
    finally:
        PASSES.remove(cancel_negations)


@setup("contributing.md#what-a-new-node-owes")
def a_pass_on_layouts(scope):
    def loss(model, x):
        return ((x @ model.w) ** 2).mean()

    yield
    PASSES.insert(PASSES.index(partition_ops) + 1, scope["multiply_squares"])
    try:
        mesh, strategy = ap.Mesh(dp=2, tp=2), ap.Strategy(zero=3, microbatches=2, recompute="cheap")
        assert "mul(x, x) : [8@dp, 4@tp]" in as_text(after("multiply_squares", lambda x: x**2, mesh, x="8@dp, 4@tp"))
        model, specs = Tensors(w=randn(4, 6)), {"w": ("tp", None)}
        assert_matches_one_device(model, loss, [(randn(5, 4),)], mesh, specs, strategy=strategy)
    finally:
        PASSES.remove(scope["multiply_squares"])


@setup("experts.md#mixtures-of-experts")
def a_mixtral(scope):
    from tests.models.zoo import ZOO

    use_hugging_face(scope, ZOO["Mixtral"].make(1), None)
    yield
    scope["program"].step(scope["x"], scope["y"])
    assert scope["program"].local_shape("model.layers.0.mlp.experts.down_proj", 0)[0] == 1
