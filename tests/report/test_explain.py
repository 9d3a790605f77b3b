import autopar as ap
from autopar.ir.rank import Collective
from autopar.report.folding import collective_groups
from tests.models.families import LLAMA_SPECS, llama, text_batch, text_loss
from tests.support import parallelized


def test_explain_folds_layers_and_fits_a_screen():
    model, mesh = llama(num_hidden_layers=6), ap.Mesh(dp=2, tp=2)
    lines = parallelized(model, text_loss, mesh, LLAMA_SPECS, inputs=text_batch(4, 8)).explain().splitlines()
    assert len(lines) <= 45 and max(map(len, lines)) <= 120

    def line_with(*words):
        (index,) = [index for index, line in enumerate(lines) if all(word in line for word in words)]
        return index

    line_with('Predicted on the cluster "H100"', "a step", "at peak")
    line_with("layers.*.self_attn.q_proj.weight x6", '("tp", None)', 'from "*.q_proj.weight"')
    line_with("layers.*.self_attn.o_proj.weight x6", '(None, "tp")', 'follows "*.q_proj.weight"')
    reduction = line_with("forward", "6 x all_reduce@tp", "4 KiB", "modeling_llama.py:", "mlp.down_proj")
    assert "partial sum" in lines[reduction + 1]


def test_a_name_does_not_make_a_collective_a_bucket():
    def record(module, reason):
        return Collective("all_gather", ("tp",), 8, "forward", "model.py:1", reason, module)

    own = [record(name, f"sort needs {name}_bucket whole") for name in ("query", "key")]
    buckets = [record(name, f"gathers {count} weights in one bucket") for count, name in [(2, "up"), (3, "down")]]
    reasons = [group.reason for group in collective_groups(own + buckets)]
    assert reasons == [own[0].reason, own[1].reason, "gathers weights, a bucket at a time"]
