import itertools
import json
import os
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar as ap
from autopar.ir.units import size
from tests.report.browser import BINARY, REQUIRED, Browser
from tests.support import parallelized

HOSTILE = ["<script>", "</script><img src=x onerror=alert(1)>", "<!--<script $data &amp; \u2028\"'"]
SPECS = {"*.qkv.weight": ("tp", None)}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(8, 18, bias=False), nn.Linear(6, 8, bias=False)

    def forward(self, x):
        q, k, v = (part.unflatten(-1, (3, 2)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        mixed = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return x + self.out(mixed).relu()  # <b>the line</b>


def squares(model, x):
    return model(x).square().mean()


def program_of(mesh, specs=SPECS, layers=4, rows=5, model=None, **strategy):
    model = model or nn.Sequential(*(Block() for _ in range(layers)))
    options = {"inputs": (torch.randn(rows, 4, 8),), "optimizer": torch.optim.AdamW(model.parameters())}
    return parallelized(model, squares, mesh, specs, strategy=ap.Strategy(**strategy), **options)


def hostile_program():
    model = nn.Sequential()
    for name in HOSTILE:
        model.add_module(name, Block())
    mesh, cluster = ap.Mesh(**{"pp": 2, "<i>": 2}), ap.Cluster(name="<u>ours</u>")
    return program_of(mesh, {"*.qkv.weight": ("<i>", None)}, model=model, microbatches=2, cluster=cluster)


def data_of(program, folder):
    program.report(folder / "plan.html")
    return json.loads(re.search(r'id="data">(.*?)</script>', (folder / "plan.html").read_text("utf-8")).group(1))


def read_to_the_end(page):
    page.run("""for (let pane = document.querySelector(".diff"), rows; rows !== (rows = pane.children.length); ) {
        pane.querySelector(".skipped")?.click();
        pane.scrollTop = pane.scrollHeight;
        pane.dispatchEvent(new Event("scroll"));
    }""")


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if BINARY is None:
        stop = pytest.fail if REQUIRED else pytest.skip
        stop("there is no browser: apt-get install chromium")
    started = Browser(tmp_path_factory.mktemp("profile"))
    yield started
    started.close()


@pytest.fixture
def shown(browser, tmp_path):
    def show(program, **options):
        program.report(tmp_path / "plan.html")
        browser.open(tmp_path / "plan.html", **options)
        return browser

    return show


@pytest.fixture(scope="module")
def uneven():
    """Three heads and five rows, each on two ranks."""
    return program_of(ap.Mesh(dp=2, tp=2), zero=1)


@pytest.fixture(scope="module")
def pipeline():
    mesh = ap.Mesh([[[7, 2], [1, 3]], [[4, 6], [5, 0]]], names=("pp", "dp", "tp"))
    return program_of(mesh, rows=8, zero=3, microbatches=4, schedule="zero_bubble", cluster=ap.Cluster(memory=2048))


def test_the_page_stands_alone_and_predicts_what_the_program_does(shown, uneven):
    page = shown(uneven)
    assert [each["request"]["url"][:5] for each in page.seen("Network.requestWillBeSent")] == ["file:"]
    assert page.texts("nav a") == ["Summary", "Mesh and tiles", "Memory", "Collectives", "Graph", "Code"]
    peak, (summary,) = size(uneven.estimate().peak_bytes), page.texts("#summary")
    assert f"Predicted peak memory{peak}" in summary and 'cluster "H100"' in summary
    assert f"peak {peak}" in page.texts("#memory text")
    calls = page.texts("#collectives tbody td:nth-child(3)")
    assert sum(map(int, calls)) == len(uneven.collectives(0))


def test_tiles_show_an_uneven_interleaved_cut_and_the_optimizers_part(shown, uneven):
    page = shown(uneven)
    page.choose("Tensor", "2.qkv.weight")
    assert page.texts(".tile") == ["ranks 0, 2", "ranks 1, 3"] * 3
    page.click(".tile", "ranks 1, 3")
    assert "rank 1 (dp=0, tp=1) on host 0 holds [4:6 + 10:12 + 16:18, :]" in page.texts("#holding")[0]
    page.click(".segments button", "optimizer")
    assert set(page.texts(".tile")) == {"rank 0", "rank 1", "rank 2", "rank 3"}


def test_each_ranks_tile_has_its_local_shape(shown, pipeline):
    page = shown(pipeline)
    for name, rank in itertools.product(["0.qkv.weight", "3.out.weight", "batch.0"], range(8)):
        page.choose("Tensor", name)
        page.click(f'.rank[data-rank="{rank}"]')
        shape = pipeline.local_shape(name, rank)
        assert page.texts("#local-shape") == ([] if shape is None else [str(list(shape))])


def test_replicas_with_unequal_rows_each_show_their_own(shown):
    page = shown(program_of(ap.Mesh(dp=2), None, layers=1, sync=ap.Decentralized()))
    page.choose("Tensor", "batch.0")
    assert page.texts("#local-shape") == ["[3, 4, 8]"]
    page.click(".segments button", "replica 1")
    assert page.texts("#local-shape") == ["[2, 4, 8]"]
    assert "1 × start_averaging@dp" in page.texts("#graph .chip.call")


def test_layers_fold_and_a_collective_leads_to_its_line(shown, uneven):
    page = shown(uneven)
    assert not page.texts(".op"), "ops are built when their module is opened"
    page.click("#graph label")
    assert "1–3" in page.texts("#graph .name") and page.texts(".copies") == ["× 3"]
    assert any("all_reduce@tp" in text and "# <b>the line</b>" in text for text in page.texts(".op.collective"))
    page.click("#collectives .sort", "phase")
    page.click("#collectives td .link")
    assert page.texts("dialog[open] .here")[0].endswith("return x + self.out(mixed).relu()  # <b>the line</b>")


def test_code_is_each_ranks_own_with_differences_marked(shown, uneven):
    page = shown(uneven)
    assert not page.texts(".row"), "the code is lined up when it comes into view"
    page.run("""new Promise((done) => {
        new MutationObserver(() => done()).observe(document.querySelector(".diff"), { childList: true });
        document.querySelector("nav a:last-child").click();
    })""")
    page.choose("Right rank", "rank 3")
    assert len(page.texts(".row")) < len(uneven.graph(0).code.splitlines()), "rows are built as they are neared"
    read_to_the_end(page)
    for rank, column in ((0, 2), (3, 4)):
        lines = page.texts(f".row > :nth-child({column}):not(.gap)")
        assert "\n".join(lines) == uneven.graph(rank).code.strip()
    assert "3" in page.texts(".left mark") and "2" in page.texts(".right mark")
    page.choose("Right rank", "rank 0")
    page.click("#code label")
    assert not page.texts(".row") and "are the same" in page.texts("#differences")[0]


def test_lining_up_keeps_a_longest_common_subsequence(shown, uneven):
    page = shown(uneven)
    for first, second, length in [
        ("abcabba", "cbabac", 4),
        ("", "ab", 0),
        ("ab", "", 0),
        ("", "", 0),
        ("ab", "xab", 2),
    ]:
        pairs = page.run(f"common('{first}', '{second}')")
        assert len(pairs) == length and all(first[i] == second[j] for i, j in pairs)


def test_a_pipeline_shows_its_timeline_and_its_pieces(shown, pipeline):
    page = shown(pipeline, scheme="dark", width=420)
    page.unfold()
    assert len(page.texts(".action.forward")) == 2 * 4 and page.texts(".action.weights")
    assert "microbatch 3: backward of stage 1" in page.texts(".action")
    assert "the device's memory" in page.texts("#memory text") and "more than" in page.texts(".figure.alarm")[0]
    page.choose("Left rank", "rank 7")
    page.choose("Left piece", "forward_0")
    read_to_the_end(page)
    lines = page.texts(".row > :nth-child(2):not(.gap)")
    assert "\n".join(lines) == pipeline.graph(7).forward_0.code.strip()
    assert page.run("document.documentElement.scrollWidth <= innerWidth")


def chosen(page, menu):
    return page.texts(f'select[aria-label="{menu}"] option:checked')[0]


def test_collectives_sort_and_the_largest_of_any_stage_is_named(shown, pipeline):
    page = shown(pipeline)
    largest = max(record.bytes for rank in range(8) for record in pipeline.collectives(rank))
    assert f" of {size(largest)}, " in page.texts("#largest")[0]
    page.click("#largest .link")
    page.click("#collectives .sort", "each")
    assert page.texts("#collectives td:nth-child(4)")[0].endswith(size(largest))
    for descends in (True, False):
        page.click("#collectives .sort", "calls")
        calls = list(map(int, page.texts("#collectives td:nth-child(3)")))
        assert calls == sorted(calls, reverse=descends) and len(set(calls)) > 1


def test_search_covers_every_piece_and_says_when_nothing_matches(shown, pipeline):
    page = shown(pipeline)
    page.type("#code input[type=search]", "Threshold_Backward")
    assert chosen(page, "Left piece").startswith("backward")
    assert page.texts(".found") and all("threshold_backward" in line for line in page.texts(".found"))
    page.type("#code input[type=search]", "no such words")
    assert page.texts("#matches") == ["No matches."]


def test_the_chosen_rank_is_the_same_in_every_section(shown, pipeline):
    page = shown(pipeline)
    page.choose("Rank", "rank 5")
    for name in ("0.qkv.weight", "3.out.weight"):
        page.choose("Tensor", name)
        page.click(".segments button", "gathered")
        assert page.texts(".rank.chosen") == ["5"]
    page.click('.rank[data-rank="2"]')
    assert {chosen(page, menu)[:6] for menu in ("Rank", "Rank for memory", "Left rank")} == {"rank 2"}


def test_a_rank_that_is_not_offered_has_one_of_its_stage_in_its_place(shown):
    page = shown(program_of(ap.Mesh(pp=2, dp=8), None, layers=2, rows=8))
    page.click('.rank[data-rank="13"]')
    assert chosen(page, "Rank").startswith("rank 8") and "in place of rank 13" in page.texts("#collectives")[0]


def test_the_keyboard_keeps_a_focus_that_can_be_seen(shown, pipeline):
    page = shown(pipeline)

    def focused_after(selector, key):
        page.run(f"document.querySelector({json.dumps(selector)}).focus()")
        page.press(key)
        assert page.run("getComputedStyle(document.activeElement).outlineColor") == "rgb(36, 88, 211)"
        return page.texts(":focus")[0]

    assert focused_after(".segments button:nth-child(2)", "Enter") == "gathered for use"
    page.click('.rank[data-rank="7"]')
    assert focused_after(".rank.chosen", "ArrowRight") == "2" and focused_after(".rank.chosen", "ArrowDown") == "3"
    assert focused_after("#collectives .sort", "Enter") == "phase"
    page.type("#code input[type=search]", "all_gather")
    assert "of rank" in focused_after("#matches button:last-child", "Enter")
    focused_after(".skipped", "Enter")
    assert page.texts(".row:focus")


def test_nothing_overflows_a_phone(shown, pipeline):
    page = shown(pipeline, width=360)
    page.choose("Left piece", "forward_")
    wide = "[...document.querySelectorAll('html, header, .card, .diff, #collectives .scroll')]"
    assert page.run(f"{wide}.filter((each) => each.scrollWidth > each.clientWidth).length") == 0
    assert page.run("document.querySelector('.row code:not(.gap)').offsetWidth") > 200


def test_one_bubble_figure_and_a_peak_with_its_place(shown, pipeline):
    page, estimate = shown(pipeline), pipeline.estimate()
    share = f"{estimate.bubble_seconds / estimate.step_seconds:.0%}"
    assert re.findall(r"\d+%", page.texts("#pipeline .note")[0]) == [share]
    assert f"{share} bubble" in page.texts("#summary")[0] and "does not fit" in page.texts("#summary")[0]
    assert re.fullmatch(
        r"on rank \d, in (forward|backward)( of| outside the modules, after) \d\S*", page.texts("#peak")[0]
    )
    assert "ZeRO stores" in page.texts("#holding")[0]


def test_buckets_and_sends_claim_no_line(pipeline, tmp_path):
    data = data_of(pipeline, tmp_path)
    groups = [group for rank in data["ranks"] for group in rank["collectives"]]
    for call, has_line in {"all_gather@dp": False, "send@pp": False, "recv@pp": False, "all_reduce@tp": True}.items():
        assert {group["source"] is not None for group in groups if group["call"] == call} == {has_line}
    assert {op["source"] for op in data["modules"][1]["ops"] if op["call"] == "all_gather@dp"} == {None}


def test_a_layer_is_on_the_stage_of_its_weights_though_others_copy_its_constants(tmp_path):
    class Shifted(nn.Linear):
        def forward(self, x, shared):
            if not shared:
                shared.append(torch.arange(8.0).cos())
            return super().forward(x) * shared[0]

    def loss(model, x):
        shared = []
        for layer in model:
            x = layer(x, shared)
        return x.sum()

    model = nn.ModuleList(Shifted(8, 8) for _ in range(3))
    options = {"strategy": ap.Strategy(microbatches=2), "inputs": (torch.ones(4, 8),)}
    data = data_of(parallelized(model, loss, ap.Mesh(pp=3), **options), tmp_path)
    assert [layer["stages"] for layer in data["modules"][0]["children"]] == [[0], [1], [2]]
    assert [stage["modules"] for stage in data["pipeline"]["stages"]] == ["0", "1", "2"]


def test_names_stay_text(shown):
    page = shown(hostile_program())
    page.choose("Left piece", "forward_0")
    page.unfold()
    page.click("#collectives td .link")
    assert set(HOSTILE) <= set(page.texts("#graph .name"))
    assert {f"{name}.qkv.weight" for name in HOSTILE} <= set(page.texts("#tiles option"))
    assert "<script>" in page.texts("#code")[0] and "<u>ours</u>" in page.texts("#summary")[0]
    assert page.texts("h1") == ["pp=2 × <i>=2"]
    assert len(page.texts("script")) == 2 and not page.texts("img, u, h1 i, code b:not(.op b)")


def test_the_notebook_fragment_is_text_with_no_styles_or_scripts_to_leak(browser, tmp_path):
    (tmp_path / "cell.html").write_text(f'<meta charset="utf-8">{hostile_program()._repr_html_()}', "utf-8")
    browser.open(tmp_path / "cell.html")
    assert not browser.texts("script, style, link, img, i, u, [id]") and len(browser.texts("body > *")) == 1
    assert {f"{name}.qkv.weight" for name in HOSTILE} <= set(browser.texts("td"))
    assert "Predicted step" in browser.texts("body")[0]


def test_one_rank_with_a_scalar_an_empty_tensor_and_no_source_file(shown):
    model, scope = nn.ParameterDict({"scale": nn.Parameter(torch.ones(())), "none": nn.Parameter(torch.ones(0, 2))}), {}
    exec(compile("loss = lambda m: m['scale'].exp() + m['none'].sum()", "<typed>", "exec"), scope)
    page = shown(parallelized(model, scope["loss"], ap.Mesh(dp=1), inputs=()))
    for name, shape in (("scale", "[]"), ("none", "[0, 2]")):
        page.choose("Tensor", name)
        assert page.texts("#local-shape") == [shape]
    page.unfold()
    page.click("#graph .link", "<typed>")
    assert "could not be read" in page.texts("dialog")[0]


def test_a_fallback_is_named_in_the_summary(tmp_path):
    opaque = torch.library.custom_op("page::op", lambda x: x + 1, mutates_args=(), schema="(Tensor x) -> Tensor")
    opaque.register_fake(lambda x: x + 1)
    program = parallelized(nn.Linear(4, 4), lambda m, x: m(opaque(x)).sum(), ap.Mesh(dp=2), inputs=(torch.ones(4, 4),))
    (text,) = data_of(program, tmp_path)["summary"]["warnings"]
    assert "page.op" in text and "test_page.py" in text and "64 B" in text


def test_a_large_mesh_offers_each_stage_and_other_shard_shapes(tmp_path):
    program = program_of(ap.Mesh(pp=2, dp=128, tp=2), layers=2, rows=130)
    assert [each["rank"] for each in data_of(program, tmp_path)["ranks"]] == [0, 256, 1, 4]


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("missing/plan.html", "there is no folder"),
        (".", "names a folder"),
        ("", "names a folder"),
        ("new/", "names a folder"),
        ("x" * 300, "too long"),
        ("a\0b", "the path of a file"),
        (None, "the path of a file"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_bad_path_is_an_error_that_leaves_nothing(uneven, tmp_path, monkeypatch, path, words):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ap.AutoparError, match=words):
        uneven.report(path)
    assert os.listdir() == []


def test_a_failed_write_keeps_the_earlier_page(uneven, tmp_path, monkeypatch):
    def fill_the_disk(path, data):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    (tmp_path / "plan.html").write_text("earlier")
    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(ap.AutoparError, match="No space left"):
        uneven.report(tmp_path / "plan.html")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]
