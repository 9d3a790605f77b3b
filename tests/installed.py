"""`make test-install`: the README's script on 2 processes, from a wheel and from a git URL, each in a new environment.

The wheel is built from the working tree, and the URL gives the latest commit. The wheel's extras follow, each with its
example. It needs a package index.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from tests.docs.pages import ROOT, SECTIONS

ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
PIP = ["-m", "pip", "--quiet", "--disable-pip-version-check"]
EXTRAS = {
    "lightning": ([], ["lightning_module.py", "--devices=2", "--zero=3", "--epochs=1"], "lightning_run/*.ckpt"),
    "hf": (["trl", "datasets"], ["sft.py", "--tiny", "--zero=3", "--steps=2", "--output=tuned"], "tuned/*.safetensors"),
}
"""What else the example needs, its command, and the file that it leaves."""


def run(*command, cwd):
    done = subprocess.run([*map(str, command)], cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout}{done.stderr}"
    return done.stdout


def build_wheel(folder):
    """From a copy, so that nothing left by an earlier build can stand in for a file that the metadata misses."""
    names = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines()
    names = [name for name in names if (ROOT / name).is_file()]
    for name in names:
        (folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / "source" / name)
    run(sys.executable, *PIP, "wheel", "--no-deps", "./source", cwd=folder)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert {"autopar/py.typed", "autopar/report/page/assets/page.html"} <= packed
    assert not (differ := packed ^ {name for name in names if name.startswith("autopar/")}), differ
    return wheel


def install(*requirements, folder):
    python = folder / "venv" / "bin" / "python"
    run(python, *PIP, "install", "--no-compile", "-c", ROOT / "constraints.txt", *requirements, cwd=folder)


def check_extras(wheel, folder):
    tools = folder / "venv" / "bin"
    for extra, (others, command, saved) in EXTRAS.items():
        install(f"{wheel}[{extra}]", folder=folder)
        run(tools / "python", "-c", f"import autopar.{extra}", cwd=folder)
        if others:
            install(*others, folder=folder)
        shutil.copy(ROOT / "examples" / command[0], folder)
        run(tools / "autopar", "run", "-n", "2", *command, cwd=folder)
        assert list(folder.glob(saved)), f"{command[0]} left no {saved}"
        print(f"ok: autopar[{extra}]")


def check(requirement, folder):
    script = next(block for section in SECTIONS for block in section.python)
    (folder / "train.py").write_text(script.text)
    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    tools = folder / "venv" / "bin"
    install(requirement, folder=folder)
    assert run(tools / "python", "train.py", cwd=folder) == script.output
    printed = run(tools / "autopar", "run", "-n", "2", "train.py", cwd=folder)
    assert sorted(printed.splitlines()) == sorted(f"{script.output}[rank 1] {script.output}".splitlines()), printed
    run(tools / "autopar", "explain", "train.py", "--html", "plan.html", cwd=folder)
    assert "<script" in (folder / "plan.html").read_text(encoding="utf-8")


def main():
    with tempfile.TemporaryDirectory() as building:
        wheel = build_wheel(Path(building))
        for requirement in (wheel, f"git+{ROOT.as_uri()}"):
            with tempfile.TemporaryDirectory() as folder:
                check(requirement, Path(folder))
                if requirement is wheel:
                    check_extras(wheel, Path(folder))
            print(f"ok: {requirement}")


if __name__ == "__main__":
    main()
