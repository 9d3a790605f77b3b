"""`ap.rank` is a public function, and a folder has the same name."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

import autopar as ap
from tests.runtime.ranks import ROOT

SCRIPT = """
import autopar.rank.kernels.fused
from autopar.rank import loop
from autopar import rank
import autopar as ap

def work():
    import autopar.rank.standalone.comm
    assert rank is ap.rank and ap.rank() == 0
    print("checked")

if __name__ == "__main__":
    ap.launch(work, 1)
"""


def test_the_function_stays_whatever_is_imported_later():
    folder = Path(ap.__file__).parent / "rank"
    for path in folder.rglob("*.py"):
        parts = path.relative_to(folder).with_suffix("").parts
        importlib.import_module(".".join(["autopar.rank", *parts]).removesuffix(".__init__"))
    assert ap.rank() == 0


@pytest.mark.long
def test_the_folder_may_be_imported_first_also_in_a_spawned_rank(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    ended = subprocess.run([sys.executable, tmp_path / "script.py"], env=variables, capture_output=True, timeout=120)
    assert b"checked" in ended.stdout, ended.stderr
