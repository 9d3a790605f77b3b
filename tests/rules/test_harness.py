"""The samples cover every op, and the harness notices what is wrong."""

import importlib
from pathlib import Path

import pytest
import torch

from autopar.rules.rule import LOWERINGS, REWRITES, RULES, Rule
from tests.rules import harness

aten = torch.ops.aten
TABLES = {"rule": RULES, "lowering": LOWERINGS, "rewrite": REWRITES}


def test_every_op_has_a_sample():
    paths = [path for path in sorted(Path(__file__).parent.glob("test_*.py")) if "\nSAMPLES = " in path.read_text()]
    files = [importlib.import_module(f"tests.rules.{path.stem}") for path in paths]
    covered = {pair for file in files for sample in file.SAMPLES for pair in harness.check(sample)}
    built_in = [(kind, op) for kind, table in TABLES.items() for op in table if op.namespace in ("aten", "autopar")]
    assert [f"{kind} of {op}" for kind, op in built_in if (kind, op) not in covered] == []


@pytest.mark.parametrize(
    ("sample", "op", "table", "wrong"),
    [
        ("const(3, 4).cumsum(1)", aten.cumsum.default, RULES, lambda call: Rule("a b -> a b")),
        ("const(3, 4).amax(1)", aten.amax.default, RULES, lambda call: Rule("a b -> a")),
        ("const(3, 3).t()", aten.t.default, RULES, lambda call: Rule("a b -> a b")),
        ("const(3).relu()", aten.relu.default, RULES, lambda call: Rule("a -> a", linear_in=(0,))),
        ("const(3) * const(3)", aten.mul.Tensor, RULES, lambda call: Rule("a, a -> a", additive=(0, 1))),
        ("const(3, 4).mean()", aten.mean.default, LOWERINGS, lambda x: x.sum()),
        ("const(3, 3).tril()", aten.tril.default, REWRITES, lambda x: x.triu()),
    ],
)
def test_a_wrong_entry_is_caught(monkeypatch, sample, op, table, wrong):
    monkeypatch.setitem(table, op, wrong)
    monkeypatch.setattr(harness, "_checked", {})
    with pytest.raises(AssertionError, match=r"(?s)result 0 .* is not "):
        harness.check.__wrapped__(sample)
