import re
import sys

import pytest

from benchmarks import sft


@pytest.mark.long
def test_a_tiny_model_has_fsdps_losses_under_zero_3_with_one_compile(tmp_path, monkeypatch, capsys):
    from tests.hf.trainers import llama, tokenizer

    llama().save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["sft.py", "fsdp2", "zero3", "--model", str(tmp_path), "--steps", "5"])
    sft.main()
    output = capsys.readouterr().out
    assert re.search(r"\| autopar, ZeRO-3( *\| [\d.]+){3} *\| 1 ", output) and "beside FSDP2" in output
