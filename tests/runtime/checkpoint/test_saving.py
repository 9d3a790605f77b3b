"""Whatever happens during a save, the path holds the old checkpoint or the new one."""

import contextlib
import itertools
import multiprocessing
import os
import random
import resource
import shutil
import time

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import autopar as ap
from autopar.runtime.checkpoint import metadata
from autopar.runtime.control.job import serve_store
from tests.runtime.checkpoint.runs import SAME, Run
from tests.support import EXACT


def filled(value, mesh=None):
    model = nn.ParameterList(torch.full((64, 64), float(value)) for _ in range(6))
    return ap.parallelize(lambda x: model[0].sum(), None, model, mesh=mesh, device="cpu", timeout=60)


def version_at(path):
    """Checks that the checkpoint is whole, and all of one save."""
    program = filled(-1)
    version = program.load(path)
    assert all((value == version).all() for value in program.state_dict().values())
    return version


def assert_no_leftovers(path):
    used = {record.file for item in metadata.read(path).values() for record in item.records}
    assert set(os.listdir(path)) == {".metadata", *used}
    assert os.listdir(path.parent) == [path.name]


@contextlib.contextmanager
def room_for(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("replaces", [False, True])
def test_the_folder_is_whole_before_every_change_to_it(replaces, tmp_path, monkeypatch):
    """A copy of the folder at some moment is what a kill at that moment leaves."""
    path, moments = tmp_path / "live" / "checkpoint", []
    path.parent.mkdir()
    if replaces:
        filled(0).save(path, 0)

    def after_a_copy(function):
        def call(*args, **kwargs):
            moments.append(shutil.copytree(path.parent, tmp_path / str(len(moments))) / path.name)
            return function(*args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        for name in ("fsync", "replace", "unlink"):
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        filled(1).save(path, 1)
    versions = [version_at(left) if replaces or left.exists() else 0 for left in moments]
    assert versions == sorted(versions)
    assert set(versions) == {0, 1}
    for left in moments:
        filled(2).save(left, 2)
        assert_no_leftovers(left)


def save_for_ever(environment, path, ready):
    os.environ.update(environment)
    torch.set_num_threads(1)
    programs = [filled(version, ap.Mesh(dp=2)) for version in (0, 1)]
    with contextlib.suppress(ap.RankError):
        for count in itertools.count():
            programs[count % 2].save(path, count % 2)
            if count == 1:
                ready.send(None)


def test_a_rank_killed_at_20_random_moments(tmp_path):
    context = multiprocessing.get_context("forkserver")  # Forking spares each rank the import of torch.
    context.set_forkserver_preload(["autopar", "pytest", "torch.distributed.checkpoint"])
    path, draw = tmp_path / "checkpoint", random.Random(0)
    for trial in range(20):
        store, (heard, ready) = serve_store(), context.Pipe(duplex=False)
        shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
        shared |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "GLOO_SOCKET_IFNAME": "lo"}
        ranks = [context.Process(target=save_for_ever, args=({**shared, "RANK": r}, path, ready)) for r in "01"]
        with heard, ready, contextlib.ExitStack() as cleanup:
            for process in ranks:
                process.start()
                cleanup.callback(process.join)
                cleanup.callback(process.kill)
            assert heard.poll(100)
            time.sleep(draw.uniform(0, 0.05))
            ranks[trial % 2].kill()
            ranks[1 - trial % 2].join(30)
            assert ranks[1 - trial % 2].exitcode == 0
        assert version_at(path) in (0, 1)
    filled(2).save(path, 2)
    assert_no_leftovers(path)


@pytest.mark.parametrize("room", [0, 2000, 50_000])
def test_a_full_disk_leaves_what_was_there(room, tmp_path):
    path, program = tmp_path / "checkpoint", filled(1)
    with pytest.raises(ap.CheckpointError, match="File too large"), room_for(room):
        program.save(path, 1)
    assert not os.listdir(tmp_path)
    filled(0).save(path, 0)
    with pytest.raises(ap.CheckpointError, match="File too large"), room_for(room):
        program.save(path, 1)
    assert version_at(path) == 0
    assert_no_leftovers(path)


def test_only_checkpoints_are_replaced(tmp_path):
    (tmp_path / "notes").write_text("mine")
    for path in (tmp_path, tmp_path / "notes"):
        with pytest.raises(ap.CheckpointError, match="leaves it alone"):
            filled(0).save(path)
    assert os.listdir(tmp_path) == ["notes"]
    path = tmp_path / "deep" / "checkpoint"
    filled(0).save(path, 0)
    (tmp_path / "notes").rename(path / "notes")
    (tmp_path / "link").symlink_to(path)
    os.truncate(path / ".metadata", 10)
    filled(1).save(tmp_path / "link", 1)
    assert (version_at(path), (path / "notes").read_text(), len(os.listdir(path))) == (1, "mine", 3)


def test_what_could_not_be_loaded_is_refused_at_once(tmp_path):
    with pytest.raises(ap.CheckpointError, match=r'extra\["data"\]\[1\] is of the type Random'):
        filled(0).save(tmp_path / "checkpoint", {"epoch": 1, "data": [0, random.Random()]})
    with pytest.raises(ap.SpecError, match="takes a path"):
        filled(0).save(None)
    assert not os.listdir(tmp_path)


def on_two_ranks(folder):
    def error_of(method, *args):
        with pytest.raises(ap.CheckpointError) as caught:
            method(*args)
        return str(caught.value)

    run = Run("tensor", seed=ap.rank(), device="meta").load(folder / "0")
    losses = run.train(0)
    run.save(folder / "1")
    with room_for(3000) if ap.rank() == 1 else contextlib.nullcontext():
        errors = [error_of(run.save, folder / "1")]
    errors.append(error_of(run.program.load, folder / "corrupted"))
    losses += run.train(1)
    other = Run("data", seed=ap.rank() + 5).load(folder / "1")
    losses += other.train(1)
    other.program.save(folder / "2", ap.rank())
    started = Run("tensor", device="meta", startup=folder / "2").program.state_dict()
    only_first = Run("data", seed=3, startup=None if ap.rank() else folder / "2").program.state_dict()
    return losses, errors, other.program.load(folder / "2"), [started, only_first]


def test_two_processes_share_the_work_and_their_errors(tmp_path):
    run = Run("tensor").save(tmp_path / "0")
    expected = run.train(0, 1)
    run.save(tmp_path / "corrupted")
    record = metadata.read(tmp_path / "corrupted")["model", "qkv.weight"].records[-1]
    with open(tmp_path / "corrupted" / record.file, "r+b") as stream:
        stream.seek(record.start + 100)
        stream.write(b"?")
    first, second = ap.launch(on_two_ranks, 2, (tmp_path,))
    assert_close(first[0], [*expected, expected[1]], **EXACT)
    assert first[1:3] == second[1:3]
    full, corrupted = first[1]
    assert "File too large\n  rank  1" in full
    assert "checksum\n  rank  1" in corrupted
    assert first[2] == 0
    resumed = Run("uneven", seed=9)
    resumed.program.load(tmp_path / "2")
    assert_close(resumed.state(), run.state(), **EXACT)
    assert_close(first[3] + second[3], [resumed.program.state_dict()] * 4, **SAME)
    records = [record for item in metadata.read(tmp_path / "2").values() for record in item.records]
    assert 0.3 < sum(record.file.endswith("-1.distcp") for record in records) / len(records) < 0.7
