import ctypes
import errno
import mmap
import os
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig

import autopar as ap
from autopar.runtime.state import paging, scratch

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere startup runs in memory")

LAYERS, WIDTH = 6, 128
LAYER_BYTES = WIDTH * WIDTH * 4
SAME = {"rtol": 0, "atol": 0}


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    monkeypatch.setattr(paging, "RESIDENT_BYTES", 2 * LAYER_BYTES)


def make(device="cpu", layers=LAYERS):
    with torch.device(device):
        return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(layers)))


def program_for(model, startup):
    options = {"mesh": ap.Mesh(dp=2, tp=2), "specs": {"0.weight": ("tp", None)}, "strategy": ap.Strategy(zero=3)}
    return ap.parallelize(lambda x: model(x).sum(), startup, model, **options)


def nameless_files():
    """The mappings and descriptors of files that have no name, which earlier tests may have left too."""
    links = [Path("/proc/self/fd", name) for name in os.listdir("/proc/self/fd")]
    lines = [os.readlink(link) for link in links if link.is_symlink()] + Path("/proc/self/maps").read_text().split("\n")
    return {line for line in lines if line.endswith("(deleted)") and "memfd" not in line}


def resident_bytes(tensor):
    """`mincore` counts a file's pages while they are in the page cache, mapped or not."""
    pages = (ctypes.c_ubyte * (tensor.nbytes // mmap.PAGESIZE))()
    start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
    assert not ctypes.CDLL(None).mincore(ctypes.c_void_p(start), ctypes.c_size_t(tensor.nbytes), pages)
    return sum(page & 1 for page in pages) * mmap.PAGESIZE


def in_place(model):
    for layer in model:
        layer.reset_parameters()
        nn.init.trunc_normal_(layer.weight, a=-1, b=1)
    nn.init.orthogonal_(model[1].weight)
    model[2].weight.add_(model[0].weight.t(), alpha=0.1)


def after_to_empty(model):
    in_place(model.to_empty(device="cpu"))


def by_assignment(model):
    for layer in model:
        layer.weight = nn.Parameter(torch.randn(WIDTH, WIDTH))
        layer.bias.data = torch.rand(WIDTH)


def through_aliases(model):
    aliases = []
    for layer in model:
        layer.weight.data = (fresh := torch.zeros(WIDTH, WIDTH))
        aliases += [fresh[3:], layer.bias.zero_()]
    for alias in aliases:
        alias.normal_()


def through_numpy(model):
    for array in [param.detach().numpy() for param in model.parameters()]:
        array[:] = torch.randn(array.shape).numpy()


@pytest.mark.parametrize("initialise", [in_place, after_to_empty, by_assignment, through_aliases, through_numpy])
def test_values_and_generator_are_one_devices_and_no_file_is_left(initialise):
    plain, model, before = make(), make("meta"), nameless_files()
    torch.manual_seed(1)
    with torch.no_grad():
        initialise(plain)
    generator = torch.get_rng_state()
    torch.manual_seed(1)
    program = program_for(model, lambda: initialise(model))
    program.evaluate(torch.ones(2, WIDTH))
    assert torch.equal(torch.get_rng_state(), generator)
    torch.testing.assert_close(dict(program.state_dict()), dict(plain.state_dict()), **SAME)
    assert nameless_files() <= before


@pytest.mark.parametrize("write", ["in place", "after to_empty", "by assignment"])
def test_most_of_the_model_is_neither_in_memory_nor_in_the_page_cache(write):
    def startup():
        for layer in model.to_empty(device="cpu") if write == "after to_empty" else model:
            if write == "by assignment":
                layer.weight = nn.Parameter(torch.empty(layer.weight.shape))
            layer.weight.fill_(1)
        assert sum(resident_bytes(layer.weight) for layer in model) <= 16 * 2**20

    # Much larger than what the kernel reads ahead.
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False, device="meta") for _ in range(12)))
    program_for(model, startup).state_dict()


@pytest.mark.parametrize(("layers", "has_file"), [(1, False), (LAYERS, True)])
def test_only_a_large_model_has_a_file_and_it_has_no_name(layers, has_file):
    model, before, seen = make("meta", layers), nameless_files(), []

    def startup():
        model.load_state_dict(make(layers=layers).state_dict())
        seen.extend(nameless_files() - before)

    program_for(model, startup).gather()
    assert bool(seen) == has_file


def test_a_failure_leaves_the_model_on_the_meta_device(monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    model = make("meta")
    with pytest.raises(ap.CheckpointError, match=r'no value: "0\.weight", "0\.bias"\n'):
        program_for(model, lambda: in_place(model[1:])).gather()
    with monkeypatch.context() as patch, pytest.raises(ap.CheckpointError, match=r"No space left[\s\S]*TMPDIR"):
        patch.setattr(os, "pwrite", full)
        program_for(model, lambda: in_place(model)).gather()
    assert all(param.is_meta and param.requires_grad for param in model.parameters())
    program_for(model, lambda: in_place(model)).gather()


def test_a_folder_in_memory_is_passed_over(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/dev/shm")
    assert scratch.folder_on_disk() != "/dev/shm"
    monkeypatch.setattr(scratch, "is_in_memory", lambda folder: True)
    model = make("meta")
    with pytest.warns(ap.AutoparWarning, match="whole model in memory"):
        program_for(model, lambda: in_place(model)).gather()


@pytest.mark.parametrize("pretrained", [False, True])
def test_the_recipes_for_a_hugging_face_model(pretrained, tmp_path):
    def fill_rotary():
        rotary = model.model.rotary_emb
        for name, value in type(rotary)(config).named_buffers():
            setattr(rotary, name, value)

    sizes = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    config = LlamaConfig(**sizes, num_attention_heads=4, tie_word_embeddings=True, use_cache=False)
    with torch.device("meta"):
        model, plain = (AutoModelForCausalLM.from_config(config) for _ in range(2))
    plain.to_empty(device="cpu").tie_weights()
    torch.manual_seed(0)
    plain.init_weights()
    plain.save_pretrained(tmp_path)
    tokens, loaded = torch.randint(512, (2, 5)), AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.manual_seed(pretrained)
    startup = [fill_rotary, tmp_path] if pretrained else model.init_weights
    options = {"mesh": ap.Mesh(dp=2), "strategy": ap.Strategy(zero=3)}
    program = ap.parallelize(lambda x: model(x, labels=x).loss, startup, model, **options)
    torch.testing.assert_close(program.evaluate(tokens), loaded(tokens, labels=tokens).loss)
    program.gather()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    torch.testing.assert_close(model.state_dict(), loaded.state_dict(), **SAME)
    torch.testing.assert_close(dict(model.named_buffers()), dict(loaded.named_buffers()), **SAME)
