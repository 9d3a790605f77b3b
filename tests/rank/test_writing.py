"""Nothing of the user's is overwritten, and a failure leaves the old files or the new ones."""

import contextlib
import errno
import itertools
import os
import stat

import pytest
import torch
from torch import nn

import autopar as ap
from autopar.rank import writing
from autopar.runtime.checkpoint import folder
from autopar.runtime.checkpoint.convert import convert
from tests.support import parallelized, sgd


@pytest.fixture
def program():
    model = nn.Linear(2, 2)
    token = "made-up-token"  # noqa: F841
    options = {"optimizer": sgd(model.parameters()), "inputs": (torch.ones(2, 2),), "device": "cpu"}
    return parallelized(model, lambda m, x: m(x).sum(), None, **options)


def write(where, text, names=("a", "sub/b", "c")):
    with writing.replacing_together(where, "test") as draft:
        (draft / "sub").mkdir()
        for name in names:
            (draft / name).write_text(text)


def test_a_second_writer_is_refused_while_the_first_moves_its_files(tmp_path, monkeypatch):
    def meet(*paths):
        real(*paths)
        with pytest.raises(ap.CheckpointError, match="another job is saving"):
            write(tmp_path, "second")

    real = os.replace
    monkeypatch.setattr(os, "replace", meet)
    write(tmp_path, "first")
    assert {(tmp_path / name).read_text() for name in ("a", "sub/b", "c")} == {"first"}
    assert not (tmp_path / writing.LOCK).exists()


@pytest.mark.parametrize("failure", range(5))
def test_a_failed_rename_leaves_all_old_files_or_all_new_ones(failure, tmp_path, monkeypatch):
    def flaky(*paths):
        if next(count) == failure:
            raise OSError(errno.EIO, "Input/output error")
        real(*paths)

    write(tmp_path, "old")
    real, count = os.replace, itertools.count()
    monkeypatch.setattr(os, "replace", flaky)
    with pytest.raises(OSError):
        write(tmp_path, "new")
    assert {writing.latest(tmp_path, name).read_text() for name in ("a", "sub/b", "c")} == {"new" if failure else "old"}
    write(tmp_path, "last", ["a", "sub/b"])
    assert {path.name for path in tmp_path.iterdir()} == {"a", "sub", ".autopar-written-test"}


def test_an_edited_file_is_neither_replaced_nor_removed(program, tmp_path):
    write(tmp_path, "old")
    (tmp_path / "c").write_text("mine")
    write(tmp_path, "new", ["a"])
    assert (tmp_path / "c").read_text() == "mine"
    program.export(tmp_path)
    program.export(tmp_path)
    (tmp_path / "train.py").write_text("mine")
    with pytest.raises(ap.CheckpointError, match=r"train\.py"):
        program.export(tmp_path)
    assert (tmp_path / "train.py").read_text() == "mine"


@pytest.mark.parametrize("name", ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"])
def test_convert_leaves_a_pretrained_folder_alone(name, program, tmp_path):
    program.save(tmp_path / "saved")
    assert convert(tmp_path / "saved", tmp_path / "out") == convert(tmp_path / "saved", tmp_path / "out")
    (tmp_path / "out" / name).write_text("mine")
    with pytest.raises(ap.CheckpointError, match=name):
        convert(tmp_path / "saved", tmp_path / "out")
    assert (tmp_path / "out" / name).read_text() == "mine"


def test_permissions_stay_and_a_tilde_is_the_home(program, tmp_path, monkeypatch):
    def write_all():
        program.save("~/saved"), program.export("~/exported"), program.report("~/plan.html")
        convert("~/saved", "~/converted"), ap.Cluster().save("~/cluster.json")
        return [path for path in tmp_path.rglob("*") if path.is_file()]

    monkeypatch.setenv("HOME", str(tmp_path))
    for path in write_all():
        path.chmod(0o600)
    assert {stat.S_IMODE(path.stat().st_mode) for path in write_all()} == {0o600}
    program.load("~/saved")


@pytest.mark.parametrize("exists", [False, True])
def test_a_second_job_cannot_save_to_the_same_path_meanwhile(exists, program, tmp_path):
    program.save(tmp_path / "saved") if exists else None
    with contextlib.ExitStack() as held:
        draft = folder.begin(tmp_path / "saved", held)
        draft.data(0).touch()
        with pytest.raises(ap.CheckpointError, match="another job is saving"):
            program.save(tmp_path / "saved")
        assert draft.data(0).exists()
    program.save(tmp_path / "saved")
    assert len(list(tmp_path.rglob("*"))) == 3


def test_a_file_system_that_cannot_rename_is_named(program, tmp_path, monkeypatch):
    def refuse(*paths):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "replace", refuse)
    with pytest.raises(ap.CheckpointError, match="cannot rename"):
        program.save(tmp_path / "saved")
    assert not list(tmp_path.iterdir())


def test_a_report_holds_only_the_statements_that_made_an_op(program, tmp_path):
    program.report(tmp_path / "plan.html")
    page = (tmp_path / "plan.html").read_text()
    assert "m(x).sum()" in page and "made-up" not in page


def test_a_pipe_is_not_replaced_by_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ap.SpecError, match="not a regular file"):
        ap.Cluster().save(tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()


def test_a_replaced_file_keeps_its_group(tmp_path):
    groups = [os.getgid() + 1] if os.getuid() == 0 else set(os.getgroups()) - {os.getgid()}
    if not groups:
        pytest.skip("this user has one group")
    (file := tmp_path / "file").touch()
    os.chown(file, -1, min(groups))
    writing.write_whole(file, "new")
    assert file.stat().st_gid == min(groups)
