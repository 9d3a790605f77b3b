"""The example that opens architecture.md, as the compiler prints it. `python -m tests.docs.walkthrough` shows it."""

import os
import re
import tempfile
from pathlib import Path
from unittest import mock

from tests.docs.pages import SECTIONS

SECTION = next(section for section in SECTIONS if section.name == "architecture.md#one-step-pass-by-pass")


def walkthrough():
    """By each pass that changes the graph, the lines that it adds or changes. The last entry is rank 0's code."""
    scope, changes, before = {"__name__": "mlp"}, {}, []
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, AUTOPAR_DUMP=folder):
        exec(compile(SECTION.python[0].text, "mlp.py", "exec"), scope)
        for dump in sorted(Path(folder).glob("*/*.txt")):
            lines = [line for line in dump.read_text().splitlines(keepends=True) if not line.startswith("#")]
            if lines != before:
                changes[dump.stem.partition("_")[2]] = "".join(line for line in lines if line not in before)
            before = lines
        code = scope["program"].graph(0).code
    return changes | {"emit": re.sub(r"\S*/mlp\.py", "mlp.py", code).strip() + "\n"}


if __name__ == "__main__":
    for name, text in walkthrough().items():
        print(f"{name}:\n{text}")
