import re
import subprocess
import sys
from pathlib import Path

DEMO = Path(__file__).parents[2] / "examples" / "demo.py"


def test_two_processes_print_the_plan_once_and_a_falling_loss():
    command = [sys.executable, "-m", "autopar", "run", "-n", "2", DEMO, "--steps", "40"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("The plan") == 1
    assert "all_reduce" in done.stdout
    assert "The function " in done.stdout
    assert "\x1b" not in done.stdout, "piped output has no control codes"
    losses = [float(value) for value in re.findall(r"^step .* loss (\S+)", done.stdout, re.MULTILINE)]
    assert losses[-1] < losses[0] - 1
