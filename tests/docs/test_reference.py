"""docs/reference.md and the docstrings, against the code."""

import dataclasses
import inspect
import re

import pytest

import autopar as ap
from autopar.cost.estimate import Estimate
from autopar.ir.emitted import Collective
from autopar.report.fallbacks import Fallback
from autopar.report.verify import Verification
from autopar.runtime.data.loader import ShardedLoader
from tests.docs.pages import ROOT
from tests.test_interface import COMMANDS

PAGE = (ROOT / "docs" / "reference.md").read_text()
SPANS = re.findall(r"`([^`]+)`", PAGE)
INSTANCES = {
    ap.Program: "program",
    ap.Mesh: "mesh",
    ap.Plan: "plan",
    ap.Cluster: "cluster",
    Estimate: "estimate",
    ShardedLoader: "loader",
}


def shown(value):
    return "Strategy()" if isinstance(value, ap.Strategy) else repr(value).replace("'", '"')


def signature(function):
    """As the page writes it: with no annotations, and no `self`."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    text = str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))
    text = re.sub(r"<Signals\.(\w+): \d+>", r"\1", text)
    return text.replace(repr(ap.Strategy()), "Strategy()").replace("'", '"')


def public_members():
    """How the page spells each, and the object that has its docstring."""
    for name in ap.__all__:
        value = getattr(ap, name)
        has_signature = inspect.isfunction(value) or value in (ap.Mesh, ap.Plan)
        yield f"ap.{name}{signature(value) if has_signature else ''}", value
    for owner, instance in INSTANCES.items():
        for name, member in vars(owner).items():
            value = getattr(owner, name)
            if isinstance(member, property) and not name.startswith("_"):
                yield f"{instance}.{name}", member
            elif inspect.isroutine(value) and not name.startswith("_"):
                of_class = f"{'ap.' * (owner.__name__ in ap.__all__)}{owner.__name__}"
                yield f"{instance if inspect.isfunction(member) else of_class}.{name}{signature(value)}", value


def test_the_page_has_each_public_name_with_its_signature_and_no_other():
    prefixes = (*(f"{name}." for name in INSTANCES.values()), "ap.", "Estimate.")
    listed = {span for span in SPANS if span.startswith(prefixes)} - {"cluster.json"}
    assert listed == {spelling for spelling, _ in public_members()}


def test_each_has_a_docstring():
    assert [spelling for spelling, value in public_members() if not value.__doc__] == []
    assert "spec" in ap.ANY.__doc__


@pytest.mark.parametrize("function", [ap.parallelize, ap.plan])
def test_docstrings_describe_each_argument(function):
    assert re.findall(r"^    (\w+):", inspect.getdoc(function), re.M) == list(inspect.signature(function).parameters)


@pytest.mark.parametrize("record", [ap.Strategy, ap.Decentralized, ap.Cluster, Estimate])
def test_each_field_is_in_its_section_and_in_the_docstring(record):
    fields = [field for field in dataclasses.fields(record) if not field.name.startswith("_")]
    section = re.search(rf"^#+ {record.__name__}\n(.*?)^#", PAGE, re.M | re.S).group(1)
    listed = re.findall(r"`(\w+(?:=[^`]+)?)`", " ".join(re.findall(r"^\| (.*?) \|", section, re.M)))
    has_defaults = record in (ap.Strategy, ap.Decentralized)
    assert set(listed) == {f"{each.name}={shown(each.default)}" if has_defaults else each.name for each in fields}
    assert set(re.findall(r"^    (\w+):", inspect.getdoc(record), re.M)) == {each.name for each in fields}


@pytest.mark.parametrize("record", [Collective, Fallback, Verification])
def test_each_record_is_listed_with_its_fields(record):
    fields = ", ".join(f"`{name}`" for name in inspect.signature(record).parameters)
    assert re.search(rf"\| `{record.__name__}` \| {fields}(\.| \|)", PAGE)


def test_each_command_is_listed_with_its_flags():
    for command, arguments in COMMANDS.items():
        assert any(span.startswith(f"autopar {command} ") for span in SPANS)
        assert all(re.search(rf"[`\[ ]{flag}\b", PAGE) for flag in re.findall(r"-[\w-]+", arguments))
