import sys

from benchmarks import compile_time


def test_one_layer_compiles_to_four_tensor_parallel_all_reduces(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["compile_time.py", "--layers", "1"])
    compile_time.main()
    assert " 4 all_reduce on tp" in capsys.readouterr().out
