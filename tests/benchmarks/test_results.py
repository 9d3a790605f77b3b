import argparse
import re
from xml.etree import ElementTree

import pytest

from benchmarks import chart
from benchmarks.results import Results, cell, report, results_file

RESULTS = Results(
    {
        "128/8/32": {"ddp": [4.0], "ddp-compiled": [3.0], "dp": [1.0], "dp-matmul": [2.0], "dp-limit": [0.5]},
        "256/8/128": {"ddp": [2.0], "dp": [2.0], "dp-matmul": [4.0], "dp-limit": [2.5]},
        "distilgpt2": {"ddp": [9.0], "dp": [1.0]},
    },
    failures={"256/8/128": {"ddp-compiled": "no result within 5 s"}},
    notes=["The JAX rows"],
)


def test_speed_up_is_of_medians_and_needs_the_peer():
    assert cell("dp", {"ddp": [0.03, 0.03, 9.0], "dp": [0.02, 0.02, 0.001]}) == "20.0 ms (1.50×)"
    assert cell("dp", {"dp": [0.02]}) == "20.0 ms"


def test_several_peers_stand_for_the_fastest_and_all_are_needed():
    timings = {"pipelining": [0.05], "interleaved": [0.03, 0.03, 9.0], "zbv": [0.04, 0.04, 0.001], "pp-best": [0.02]}
    assert cell("pp-best", timings) == "20.0 ms"
    assert cell("pp-best", {**timings, "dualpipev": [0.06]}) == "20.0 ms (1.50×)"


def test_summary_takes_every_size_of_the_gpt_and_no_other_model():
    lines = re.sub(" +", " ", report(RESULTS)).splitlines()
    assert "same matmul kernel" in lines[0]
    assert lines[4] == "| dp | 1.15 | 1.00 (0.50) |"
    assert "| dp | 2.00 (1.00) |" in lines
    assert "| dp: autopar, with torch's matmul kernel | 4.00 | 1.60 |" in lines


def test_failed_and_left_out_rows_are_reported():
    lines = re.sub(" +", " ", report(RESULTS)).splitlines()
    assert "| dp: DDP, torch.compile | 3000.0 ms (1.33×) | failed | |" in lines
    assert "- dp: DDP, torch.compile, at 256/8/128: no result within 5 s" in lines
    assert "- The JAX rows" in lines


def test_a_file_gives_the_results_back_and_another_is_refused(tmp_path):
    path = tmp_path / "results.json"
    RESULTS.write(path)
    assert results_file(str(path)) == RESULTS
    path.write_text('{"other": 1}')
    with pytest.raises(argparse.ArgumentTypeError, match="is not what"):
        results_file(str(path))


def test_chart_has_bars_in_proportion_to_the_means():
    root = ElementTree.fromstring(chart.chart(chart.mean_speed_ups(RESULTS), sizes=2))
    *_, like_for_like, default = (float(bar.get("width")) for bar in root.findall("{*}rect"))
    assert default == pytest.approx(2 * like_for_like)
    assert {"2.00×", "1.00×", "over DDP"} <= {text.text for text in root.findall("{*}text")}
