"""A program that was written against a released version must keep working. Add to these; never take away."""

import argparse
import inspect

import pytest

import autopar as ap
from autopar import cli
from autopar.cost.estimate import Estimate
from autopar.ir.emitted import Collective
from autopar.report.fallbacks import Fallback
from autopar.report.verify import Verification
from autopar.runtime.data.loader import ShardedLoader

SIGNATURES = {
    "parallelize": "loss startup params * mesh specs inputs strategy optimizer clip_norm precision"
    " device backend timeout varying",
    "wrap": "module * startup options",
    "program_of": "module",
    "shard_tensor": "t mesh spec",
    "shard_op": "fn mesh in_specs out_specs",
    "recompute": "fn_or_module",
    "stage": "module index",
    "register_rule": "op rule",
    "plan": "loss params * inputs world_size cluster memory_limit optimizer precision",
    "Plan": "mesh specs strategy estimate",
    "local": "batch pad pad_side",
    "launch": "fn nprocs args",
    "rank": "",
    "world_size": "",
    "Mesh": "ranks * names sizes",
    "Strategy": "* zero zero_group microbatches independent_microbatches schedule recompute logit_block sync auto"
    " memory_limit cluster bucket_bytes inductor cuda_graphs",
    "Decentralized": "peers interval hierarchical precision",
    "Cluster": "* name devices_per_host memory half_flops single_flops double_flops memory_bandwidth function_rate"
    " attention_efficiency convolution_efficiency op_seconds call_seconds host_latency host_bandwidth network_latency"
    " network_bandwidth overlap shared_memory asynchronous kernel_seconds",
}
ERRORS = ["SpecError", "TraceError", "PlanError", "LaunchError", "RankError", "CheckpointError"]
PROGRAM = {
    **dict.fromkeys(["step", "value_and_grad", "evaluate", "verify", "compile"], "args * kwargs"),
    **dict.fromkeys(["optimizer_state_dict", "gather", "graph", "startup_graph", "collectives"], "rank"),
    **dict.fromkeys(["fallbacks", "explain", "estimate"], ""),
    "state_dict": "rank replica",
    "function": "fn",
    "gathered": "",
    "save_weights": "folder module trained_only",
    "save": "path extra",
    "save_on_signal": "path extra signals",
    "load": "path",
    "report": "path",
    "export": "folder",
    "shard_loader": "loader pad pad_side by_rows",
    "spec": "name",
    "local_shape": "name rank",
}
PROPERTIES = ["mesh", "compiles", "grad_norm", "loss_scale", "data_rank", "data_size"]
MEMBERS = {
    ap.Mesh: "names shape size coordinates(rank) groups(axes)",
    ap.Plan: "save(path) load(path)",
    ap.Cluster: "preset(name * changes) flops(dtype) to_dict() from_dict(data where) load(path) save(path)",
    Estimate: "comm_formula peak_formula memory_formulas to_dict() from_dict(data where)",
    ShardedLoader: "state_dict() load_state_dict(state)",
}
FIELDS = {
    Estimate: "step_seconds peak_bytes comm_bytes memory compute_seconds within_hosts_seconds between_hosts_seconds"
    " exposed_seconds bubble_seconds",
    Collective: "kind axes bytes phase source reason module",
    Fallback: "op bytes phase source module",
    Verification: "summary op source module phase",
}
COMMANDS = {
    "run": "-n/--nprocs script args",
    "explain": "-n/--nprocs --html --measure --rank script args",
    "calibrate": "-n/--nprocs -o/--out",
    "convert": "checkpoint out",
}


def spelled(function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    positional = [each.name for each in parameters if each.kind < each.KEYWORD_ONLY]
    keywords = [each.name for each in parameters if each.kind >= each.KEYWORD_ONLY]
    return " ".join([*positional, *(["*", *keywords] if keywords else [])])


def test_public_names_and_arguments():
    assert set(ap.__all__) == {*SIGNATURES, *ERRORS, "AutoparError", "AutoparWarning", "ANY", "Program"}
    assert {name: spelled(getattr(ap, name)) for name in SIGNATURES} == SIGNATURES
    assert all(issubclass(getattr(ap, name), ap.AutoparError) for name in ERRORS)


def test_the_hugging_face_plug_in():
    assert spelled(ap.hf.parallelize) == "trainer * mesh specs strategy backend timeout varying"


@pytest.mark.long
def test_the_lightning_plug_in():
    from autopar.lightning import AutoparStrategy

    assert spelled(AutoparStrategy) == "* mesh specs strategy backend timeout start_method"


def test_a_programs_methods():
    public = {name: member for name, member in vars(ap.Program).items() if not name.startswith("_")}
    assert set(public) == {*PROGRAM, *PROPERTIES}
    assert {name: spelled(public[name]) for name in PROGRAM} == PROGRAM
    assert all(member.__doc__ for member in public.values())


def test_the_members_of_other_classes():
    def members(owner):
        for name, member in vars(owner).items():
            if not name.startswith("_") and isinstance(member, property):
                yield name
            elif not name.startswith("_") and inspect.isroutine(member):
                yield f"{name}({spelled(getattr(owner, name))})"

    assert {owner: " ".join(members(owner)) for owner in MEMBERS} == MEMBERS


def test_the_fields_of_results():
    fields = {record: [name for name in inspect.signature(record).parameters if name[0] != "_"] for record in FIELDS}
    assert fields == {record: names.split() for record, names in FIELDS.items()}


def test_commands_and_their_flags():
    (commands,) = (each for each in cli._parser()._actions if isinstance(each, argparse._SubParsersAction))
    found = {
        name: " ".join("/".join(each.option_strings) or each.dest for each in parser._actions if each.dest != "help")
        for name, parser in commands.choices.items()
    }
    assert found == COMMANDS
