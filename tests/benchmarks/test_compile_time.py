import sys

from benchmarks import compile_time


def test_one_layer_compiles_to_four_tensor_parallel_all_reduces_and_at_each_length(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["compile_time.py", "--layers", "1", "--lengths", "3"])
    compile_time.main()
    output = capsys.readouterr().out
    assert " 4 all_reduce on tp" in output
    assert "at 3 lengths from 64 to 96" in output
    assert "all, in 2 compiles" in output
