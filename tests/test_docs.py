"""Runs the code in the README and the docs, and follows their links. No list names the pages or blocks to run."""

import ast
import contextlib
import json
import os
import re
import shlex
import subprocess
import sys

import pytest

import autopar as ap
from autopar import cli
from tests.docs.pages import PAGES, ROOT, SECTIONS, prelude, run, sections
from tests.docs.pairs import PAIRS, compare_pairs
from tests.docs.setups import SETUPS
from tests.docs.walkthrough import SECTION, walkthrough

LONG = {
    "checkpoints.md#starting-from-weights",
    "experts.md#mixtures-of-experts",
    "models.md#other-strategies",
    "planner.md#on-a-given-mesh",
    "planner.md#searching-meshes-too",
    "running.md#started-by-autopar",
    "trainers.md#hugging-face-and-trl",
    "trainers.md#lightning",
    "training.md#a-model-that-is-larger-than-a-ranks-memory",
}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks_of(page, language=None):
    return [block for section in sections(page) for block in section.blocks if language in (None, block.language)]


def case(section):
    return pytest.param(section, id=section.name, marks=[pytest.mark.long] * (section.name in LONG))


def run_as_script(block, folder):
    (folder / "script.py").write_text(block.text)
    subprocess.run([sys.executable, "script.py"], env={**os.environ, "PYTHONPATH": str(ROOT)}, check=True, timeout=300)


def use(program, *batch):
    """A fragment that only makes a program has not shown that its arguments work."""
    program.compile(*batch)
    if program.mesh.size <= 8:
        assert program.evaluate(*batch).isfinite()


@pytest.mark.parametrize("section", [case(each) for each in SECTIONS if each.python and each not in PAIRS])
def test_the_code_runs_and_prints_what_the_page_says(section, capfd, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    stands_alone = section.python[0].text.startswith("import torch\n")
    scope = {"__name__": "page"} if stands_alone else prelude()
    given = scope.get("program")
    with SETUPS.get(section.name, contextlib.nullcontext)(scope):
        for block in section.python:
            capfd.readouterr()
            if "__main__" in block.text:
                run_as_script(block, tmp_path)
            else:
                run(block, section.page, scope)
            printed = capfd.readouterr().out
            assert block.output in (None, printed) and block.excerpt in printed, printed
        if not stands_alone and scope["program"] is not given:
            use(scope["program"], scope["x"], scope["y"])


@pytest.mark.long
def test_both_sides_of_a_migration_train_the_same_weights():
    assert len(PAIRS) >= 4
    ap.launch(compare_pairs, 2)


def test_the_readme_shows_its_scripts_output():
    assert blocks_of(ROOT / "README.md", "python")[0].output


def test_the_walkthrough_is_what_the_compiler_prints():
    printed = walkthrough()
    assert [block.text for block in SECTION.blocks[1:]] == list(printed.values())
    introductions = [each.rpartition("\n\n")[2] for each in SECTION.page.read_text().split("\n\n```text")[:-1]]
    assert all(f"`{name}`" in text for name, text in zip(printed, introductions, strict=True))


def test_the_docs_stay_short():
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in PAGES) < 24_000


def test_setups_and_marks_name_sections_that_have_code():
    assert {*SETUPS, *LONG} <= {section.name for section in SECTIONS if section.python}


def is_python(text):
    with contextlib.suppress(SyntaxError):
        return any(isinstance(node, ast.Call | ast.Import | ast.ImportFrom) for node in ast.walk(ast.parse(text)))
    return text.lstrip().startswith(">>>")


@each_page
def test_no_python_hides_in_another_kind_of_block(page):
    for block in blocks_of(page):
        where = f"{page.name}:{block.line}"
        assert block.language in ("python", "sh", "text", "json"), f"{where} needs a fence with one of these languages"
        if block.language != "python" and block not in SECTION.blocks:  # That section is the compiler's own text.
            assert not is_python(block.text) and not re.search(r"python\S* +(-c|-? *<<)", block.text), where
        if block.language == "json":
            json.loads(block.text)


@each_page
def test_commands_exist(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    assert set(re.findall(r"(?:^|`)make ([a-z][\w-]+)(?=`|$| +[A-Z#])", page.read_text(), re.M)) <= set(targets)
    for block in blocks_of(page, "sh"):
        for command in re.findall(r"^(?:\.venv/bin/)?autopar (.*)", block.text, re.M):
            cli._parser().parse_args(cli._options_first(shlex.split(command, comments=True)))


@each_page
def test_the_files_that_a_page_names_exist(page):
    named = re.findall(r"(?<![\w/])(?:autopar|benchmarks|examples|tests)/[\w/]+\.py", page.read_text())
    new = {"autopar/passes/negations.py", "tests/passes/test_negations.py"}  # A worked example makes these.
    assert [name for name in named if name not in new and not (ROOT / name).exists()] == []


@each_page
def test_links_and_anchors_lead_somewhere(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in [section.anchor for section in sections(target)])

    assert [link for each in sections(page) for link in each.links if "://" not in link and not resolves(link)] == []


def test_the_readme_links_every_page():
    linked = {link.partition("#")[0] for section in sections(ROOT / "README.md") for link in section.links}
    assert {page.relative_to(ROOT).as_posix() for page in PAGES[1:]} <= linked
