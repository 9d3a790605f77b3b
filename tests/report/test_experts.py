import pytest
import torch

import autopar as ap
from benchmarks.plan_time import qwen3_moe
from tests.passes.experts.mixture import batch, cut_on, loss, mixture
from tests.report.test_page import browser, shown  # noqa: F401
from tests.support import parallelized


def program_of(mesh, specs, **strategy):
    options = {"inputs": batch(8), "strategy": ap.Strategy(**strategy)}
    return parallelized(mixture(experts=6), loss, ap.Mesh(**mesh), specs, **options)


@pytest.mark.parametrize(
    ("mesh", "specs", "strategy", "words"),
    [
        ({"dp": 2}, None, {"recompute": ["0"]}, "all 6 experts on each rank; they get 40 tokens"),
        ({"dp": 4}, cut_on("dp"), {}, "2 of 6 experts on a rank, cut on dp; they get 27 tokens"),
        (
            {"dp": 2, "ep": 2, "tp": 2},
            cut_on("ep", "tp"),
            {"microbatches": 2},
            "3 of 6 experts on a rank, cut on ep, each split on tp; they get 10 tokens in each microbatch",
        ),
    ],
    ids=["whole", "uneven", "tp inside"],
)
def test_explain_says_where_the_experts_are(mesh, specs, strategy, words):
    text = " ".join(program_of(mesh, specs, **strategy).explain().split())
    assert f"Experts: 2 x *.experts: {words} Predictions assume that all experts get equally many tokens." in text
    assert "float32" not in text


@pytest.mark.parametrize(("implementation", "warns"), [("grouped_mm", True), ("batched_mm", False)])
def test_experts_that_autocast_leaves_out_are_pointed_out(implementation, warns):
    model, tokens = qwen3_moe(1, 128, implementation), torch.zeros(2, 8, dtype=torch.int64, device="meta")
    program = parallelized(model, lambda m, x: m(x).logits.sum(), ap.Mesh(dp=2), inputs=(tokens,), precision="bf16")
    assert ("The experts multiply in float32" in program.explain()) == warns


def test_the_page_and_a_notebook_say_so_too(shown):  # noqa: F811
    program, cut = program_of({"dp": 2}, cut_on("dp")), "3 of 6 experts on a rank, cut on dp"
    page = shown(program)
    (note,) = page.texts("#experts")
    assert cut in page.texts(".chip") and "40 tokens" in note and "equally many" in note
    assert note in program._repr_html_()
