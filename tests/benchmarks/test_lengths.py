import re
import sys

import pytest

from benchmarks import lengths
from tests.models.families import llama


@pytest.mark.long
def test_a_tiny_model_trains_as_under_ddp_with_two_compiles(tmp_path, monkeypatch, capsys):
    llama().save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["lengths.py", "--model", str(tmp_path), "--steps", "5", "--rounds", "1"])
    lengths.main()
    output = capsys.readouterr().out
    assert re.search(r"\| autopar( *\| [\d.]+){3} *\| 2 ", output) and "with a symbol" in output
