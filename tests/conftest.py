import pytest
import torch

torch.set_num_threads(1)


def pytest_addoption(parser, pluginmanager):
    """`make test-gpu` runs in a Python that may have no plugins, where pyproject.toml still passes xdist's option."""
    if not pluginmanager.hasplugin("xdist"):
        parser.addoption("--dist", help="means nothing without pytest-xdist")


def pytest_configure(config):
    config.addinivalue_line("markers", "xdist_group: tests that share a worker")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests share fixtures and so a worker. All rules share one, as `test_harness` reuses their results."""
    for item in items:
        group = "rules" if item.path.parent.name == "rules" else str(item.path.relative_to(item.config.rootpath))
        item.add_marker(pytest.mark.xdist_group(group))
