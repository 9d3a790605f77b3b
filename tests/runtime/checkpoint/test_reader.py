"""A checkpoint that cannot be used is an error that names the cause, and changes nothing."""

import os
import pickle
import shutil
import zlib
from dataclasses import replace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.testing import assert_close

import autopar as ap
from autopar.runtime.checkpoint import metadata
from autopar.runtime.checkpoint.boxes import tile
from autopar.runtime.checkpoint.values import to_bytes
from tests.runtime.checkpoint.runs import SAME, Model, Run


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    run, path = Run("tensor", seed=1), tmp_path_factory.mktemp("good")
    run.train(0)
    run.save(path)
    return path


@pytest.fixture(scope="module")
def running():
    run = Run()
    run.train(0, 1)
    return run


def data_file(path):
    return next(path.glob("*.distcp"))


def edit_items(path, change):
    items = metadata.read(path)
    change(items)
    (path / ".metadata").write_bytes(metadata.encode(items))


def flip(file, at):
    data = bytearray(file.read_bytes())
    data[at] ^= 1
    file.write_bytes(data)


def newer(path):
    table = path / ".metadata"
    table.write_bytes(table.read_bytes().replace(b"autopar checkpoint 3", b"autopar checkpoint 4"))


def foreign(path):
    shutil.rmtree(path)
    with pytest.warns(UserWarning):
        dcp.save({"weight": torch.ones(2)}, checkpoint_id=path, no_dist=True)


def saved_by(**options):
    return lambda path: Run(**options).program.save(path)


def changed(change):
    def make():
        change(model := Model())
        return model

    return saved_by(model=make)


def two_groups(params):
    first, *rest = params
    return torch.optim.AdamW([{"params": [first]}, {"params": rest}])


def planted(key, value):
    """Puts another value under a key, with a checksum that fits."""

    def plant(path):
        data, file = to_bytes(value), data_file(path)
        record = metadata.Record((), file.name, file.stat().st_size, len(data), zlib.crc32(data))
        edit_items(path, lambda items: items.update({key: metadata.Item(records=[record])}))
        file.write_bytes(file.read_bytes() + data)

    return plant


CAUSES = {
    'damaged: "program"': planted(("program",), {"scalars": {"draws": "x"}, "written_buffers": []}),
    '"program" is not': planted(("program",), {"scalars": None, "written_buffers": []}),
    'damaged: "optimizer.attributes"': planted(("optimizer", "attributes"), {"param_groups": 1}),
    '"optimizer.attributes" is not': planted(("optimizer", "attributes"), 1),
    'the exp_avg of "qkv.bias" is not': planted(("optimizer", "state", "qkv.bias", "exp_avg"), torch.zeros(1)),
    "does not exist": shutil.rmtree,
    "is not an autopar checkpoint": lambda path: [file.unlink() for file in path.iterdir()],
    "another program wrote": foreign,
    "version 4, newer": newer,
    "incomplete: it has no .metadata": lambda path: (path / ".metadata").unlink(),
    "metadata is truncated": lambda path: os.truncate(path / ".metadata", 500),
    "metadata is truncated or corrupted": lambda path: flip(path / ".metadata", 500),
    "incomplete: the file .* is missing": lambda path: data_file(path).unlink(),
    "distcp is truncated": lambda path: os.truncate(data_file(path), 5000),
    '"optimizer.state.*" in .* fails its checksum': lambda path: flip(data_file(path), -900),
    'a box of "model.qkv.bias" is missing': lambda path: edit_items(
        path, lambda i: i["model", "qkv.bias"].records.pop()
    ),
    'another model: "table.weight" is .11, 6. there': saved_by(model=lambda: Model(6)),
    'another model\n  lacks "unused.weight"': changed(lambda model: delattr(model, "unused")),
    'another model\n  adds  "more.weight"': changed(lambda model: setattr(model, "more", nn.Linear(1, 1))),
    "are tied in this model": changed(lambda model: setattr(model, "head", nn.Linear(4, 11, bias=False))),
    "has no optimizer state": saved_by(optimizer=None),
    "another optimizer: SGD, not AdamW": saved_by(optimizer=torch.optim.SGD),
    "2 parameter groups": saved_by(optimizer=two_groups),
    '"gain" in its group 0': saved_by(optimizer=lambda params: torch.optim.AdamW(list(params)[1:])),
}


@pytest.mark.parametrize("cause", CAUSES)
def test_the_cause_is_named_and_nothing_changes(cause, good, running, tmp_path):
    path = shutil.copytree(good, tmp_path / "checkpoint")
    CAUSES[cause](path)
    before = running.state(), running.program._engine.key()
    with pytest.raises(ap.CheckpointError, match=cause):
        running.program.load(path)
    assert_close((running.state(), running.program._engine.key()), before, **SAME)


def test_a_failed_load_leaves_the_startup_and_the_users_optimizer(good, tmp_path):
    path = shutil.copytree(good, tmp_path / "checkpoint")
    flip(data_file(path), -900)
    run = Run(device="meta", startup=good)
    with pytest.raises(ap.CheckpointError):
        run.load(path)
    assert run.model.qkv.weight.is_meta
    assert run.optimizer.state_dict()["state"] == {}
    assert_close(run.program.state_dict(), Run().load(good).program.state_dict(), **SAME)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("where", [".metadata", "signed .metadata", "extra", "model.gain", "state dict"])
def test_no_file_can_run_code(where, good, running, tmp_path):
    path, payload = shutil.copytree(good, tmp_path / "checkpoint"), MakesAFolder(tmp_path / "ran")

    def plant(items):
        data, (record,) = to_bytes(payload), items[tuple(where.split("."))].records
        planted = replace(record, start=data_file(path).stat().st_size, length=len(data), checksum=zlib.crc32(data))
        items[tuple(where.split("."))].records = [planted]
        data_file(path).write_bytes(data_file(path).read_bytes() + data)

    if where.endswith(".metadata"):
        data = pickle.dumps(payload)
        last_line = f"\nautopar checkpoint 1 {zlib.crc32(data):08x}\n".encode() if "signed" in where else b""
        (path / ".metadata").write_bytes(data + last_line)
    elif where == "state dict":
        torch.save({"gain": payload}, tmp_path / "weights.pt")
    else:
        edit_items(path, plant)
    with pytest.raises(ap.CheckpointError, match=None if ".metadata" in where else "without running code"):
        Run(startup=tmp_path / "weights.pt").state() if where == "state dict" else running.load(path)
    assert not (tmp_path / "ran").exists()


def test_boxes_must_hold_every_element_once():
    assert tile([(range(2), range(1)), (range(1), range(1, 2)), (range(1, 2), range(1, 2))], (2, 2))
    assert not tile([(range(2),), (range(1, 3),)], (4,))
    assert not tile([(range(1, 5),)], (4,))
    assert not tile([], ())
