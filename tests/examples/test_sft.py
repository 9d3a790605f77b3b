import os
import re
import subprocess
import sys

import pytest

from tests.docs.pages import ROOT

LAUNCHERS = {
    "autopar run": (["autopar", "run", "-n", "2"], ["--zero", "3"]),
    "torchrun": (
        ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"],
        ["--tp", "2"],
    ),
}


@pytest.mark.long
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_the_loss_falls_and_the_model_opens(launcher, tmp_path):
    from transformers import AutoModelForCausalLM

    start, mesh = LAUNCHERS[launcher]
    flags = ["--tiny", "--steps", "8", "--lr", "0.01", "--output", str(tmp_path), *mesh]
    command = [sys.executable, "-m", *start, str(ROOT / "examples" / "sft.py"), *flags]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    losses = [float(each) for each in re.findall(r"'loss': '?([\d.]+)", done.stdout)]
    assert len(losses) == 8 and losses[-1] < losses[0] - 0.5
    _, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"]
