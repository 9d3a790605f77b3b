"""The conventions of the source tree that no linter holds."""

import re
from collections import Counter
from pathlib import Path

import autopar as ap

PACKAGE = Path(ap.__file__).parent
SOURCES = {path.relative_to(PACKAGE): path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py")}


def test_no_two_classes_share_a_name():
    names = Counter(name for text in SOURCES.values() for name in re.findall(r"(?m)^class (\w+)", text))
    assert [name for name, count in names.items() if count > 1] == []


def test_only_the_ir_touches_meta():
    assert {path.parts[0] for path, text in SOURCES.items() if re.search(r"\.meta\b", text)} == {"ir"}


def test_each_folder_is_a_package_and_so_part_of_a_wheel():
    assert {path.parent / "__init__.py" for path in SOURCES} <= SOURCES.keys()
