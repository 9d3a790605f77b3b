"""A path or a state dict as `startup` gives what the model's own library loads, or an error that names the cause."""

import copy
import re

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers as hf
from safetensors.torch import save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import autopar as ap
from tests.models.families import llama
from tests.models.zoo import ZOO
from tests.sweep.weights import moved, verdict

pytestmark = pytest.mark.filterwarnings("error::autopar.AutoparWarning")


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Sequential(nn.Linear(8, 8), nn.Tanh()), nn.Linear(8, 2))


def started(startup, params):
    return dict(ap.parallelize(lambda x: x, startup, params, mesh=ap.Mesh(dp=2), device="cpu").state_dict())


def assert_starts_as(expected, startup, params):
    torch.testing.assert_close(started(startup, params), dict(expected.state_dict()), rtol=0, atol=0)


def with_lora(base, **options):
    return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], **options))


@pytest.mark.parametrize("name", ZOO)
def test_a_folder_of_each_family(name, tmp_path):
    saved = moved(ZOO[name].make(2))
    if isinstance(saved, hf.PreTrainedModel):
        saved.save_pretrained(tmp_path, max_shard_size="40KB")
    else:
        torch.save(saved.state_dict(), tmp_path / "pytorch_model.bin")
    assert_starts_as(saved, tmp_path, ZOO[name].make(2))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "names", [("qwen3_moe", "Qwen3MoeForCausalLM"), ("llava", "LlavaForConditionalGeneration")], ids=lambda n: n[0]
)
def test_architectures_of_the_sweep(names):
    assert verdict(*names) == "equal"


def test_converted_weights_go_into_a_model_inside_another_and_under_lora(tmp_path):
    saved = moved(ZOO["Mixtral"].make(1))
    saved.save_pretrained(tmp_path)
    model = nn.ModuleDict({"backbone": with_lora(ZOO["Mixtral"].make(1)), "head": nn.Linear(2, 2)})
    with pytest.warns(ap.AutoparWarning, match="no values for.*lora_A"):
        found = started(tmp_path, model)
    plain = {re.sub(r"backbone.base_model.model.|base_layer\.", "", key): value for key, value in found.items()}
    assert all(torch.equal(plain[key], value) for key, value in saved.state_dict().items())


@pytest.mark.parametrize("one_folder", [False, True])
@pytest.mark.parametrize("options", [{}, {"use_dora": True, "modules_to_save": ["lm_head"]}], ids=["plain", "more"])
def test_a_base_and_an_adapter(options, one_folder, tmp_path):
    base, folders = moved(llama()), [tmp_path] if one_folder else [tmp_path / "base", tmp_path / "adapter"]
    base.save_pretrained(folders[0])
    saved = with_lora(base, **options)
    with torch.no_grad():
        for parameter in (each for each in saved.parameters() if each.requires_grad):
            parameter.add_(1)
    saved.save_pretrained(folders[-1])
    assert_starts_as(saved, folders, with_lora(llama(), **options))
    with pytest.raises(ap.CheckpointError, match="trained with lora_alpha=8"):
        started(folders, with_lora(llama(), lora_alpha=32, **options))
    with pytest.raises(ap.CheckpointError, match="get_peft_model"):
        started(folders, llama())


def test_a_module_that_peft_trains_in_full_starts_from_the_base(tmp_path):
    (base := moved(llama())).save_pretrained(tmp_path)
    with pytest.warns(ap.AutoparWarning, match="lora_A"):
        found = started(tmp_path, with_lora(llama(), modules_to_save=["lm_head"]))
    assert torch.equal(found["base_model.model.lm_head.modules_to_save.default.weight"], base.lm_head.weight)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("as_file", [False, True])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (checkpoint_wrapper, checkpoint_wrapper),
        (nn.utils.weight_norm, nn.utils.parametrizations.weight_norm),
        (nn.utils.spectral_norm, nn.utils.spectral_norm),
    ],
    ids=["checkpoint_wrapper", "weight_norm", "spectral_norm"],
)
def test_modules_with_hooks_load_as_load_state_dict_does(before, after, as_file, tmp_path):
    saved, model, plain = mlp(), mlp(), mlp()
    saved[0], model[0], plain[0] = before(saved[0]), after(model[0]), after(plain[0])
    plain.load_state_dict(saved.state_dict())
    torch.save(saved.state_dict(), tmp_path / "file")
    assert_starts_as(plain, tmp_path / "file" if as_file else saved.state_dict(), model)


def test_an_override_may_change_values_and_a_later_hook_sees_them():
    class Flipped(nn.Linear):
        def _load_from_state_dict(self, values, prefix, *rest):
            values[prefix + "weight"] = values.pop(prefix + "kernel").t()
            super()._load_from_state_dict(values, prefix, *rest)

    model, kernel = Flipped(2, 3, bias=False), torch.randn(2, 3)
    model.register_load_state_dict_post_hook(lambda module, keys: setattr(module, "total", module.weight.sum().item()))
    assert torch.equal(started({"kernel": kernel}, model)["weight"], kernel.t())
    assert model.total == pytest.approx(kernel.sum().item())


def test_keys_from_compiled_blocks():
    saved = mlp()
    values = {key.replace("1.0.", "1._orig_mod.0."): value for key, value in saved.state_dict().items()}
    assert_starts_as(saved, values, mlp())


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("nest", [lambda s: s, lambda s: {"model": s, "step": 3}, lambda s: {"app": {"model": s}}])
def test_a_folder_of_torchs_distributed_checkpoint(nest, tmp_path):
    saved = mlp()
    dcp.save(nest(saved.state_dict()), checkpoint_id=tmp_path)
    assert_starts_as(saved, tmp_path, mlp())


def test_a_state_dict_under_any_one_key_and_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    saved = mlp()
    torch.save({"net": saved.state_dict(), "epoch": 3, "args": {"lr": 1}}, tmp_path / "one.pt")
    torch.save({"net": saved.state_dict(), "ema": mlp().state_dict()}, tmp_path / "two.pt")
    assert_starts_as(saved, "~/one.pt", mlp())
    with pytest.raises(ap.CheckpointError, match='several state dicts: "net", "ema"'):
        started("~/two.pt", mlp())


def test_each_module_may_have_its_own_startup_and_a_function_may_return_one(tmp_path):
    saved = nn.ModuleDict({"teacher": mlp(), "student": mlp(), "other": mlp()})
    save_file(saved.teacher.state_dict(), tmp_path / "teacher")
    models = {"teacher": mlp(), "student": mlp(), "other": copy.deepcopy(saved.other)}
    assert_starts_as(saved, {"teacher": lambda: tmp_path / "teacher", "student": saved.student.state_dict()}, models)
    assert_starts_as(saved.other, saved.other.state_dict, mlp())
    with pytest.raises(ap.SpecError, match="'techer', which is no module"):
        started({"techer": tmp_path / "teacher"}, models)


@pytest.mark.parametrize(
    ("lost", "renamed", "cause"),
    [
        (r"1\.mlp\.up_proj", False, "gap in a stack"),
        (r"layers\.1\.", False, "gap in a stack"),
        (r"q_proj\.bias", False, "a module in part"),
        (r"up_proj", True, "other keys than the model"),
    ],
)
def test_a_hole_in_the_body_is_refused_unless_it_is_meant(lost, renamed, cause, tmp_path):
    values, model = llama(attention_bias=True).state_dict(), llama(attention_bias=True)
    kept = {key: value for key, value in values.items() if not re.search(lost, key)}
    save_file(kept | {f"{key}_old": values[key] for key in values if renamed and key not in kept}, tmp_path / "file")
    for startup in (tmp_path / "file", [lambda: moved(model), tmp_path / "file"]):
        with pytest.raises(ap.CheckpointError, match=cause):
            started(startup, model)
    before = copy.deepcopy(model.state_dict())
    torch.testing.assert_close(started([model.state_dict(), kept], model), before | kept, rtol=0, atol=0)


def test_a_new_head_stays_as_it_was_built_and_is_named():
    old, new = (nn.ModuleDict({"body": nn.Linear(4, 4), name: nn.Linear(4, 2)}) for name in ("readout", "classifier"))
    head = new.classifier.weight.detach().clone()
    with pytest.warns(ap.AutoparWarning, match=r'does not use: "readout.weight".*no values for "classifier.weight"'):
        assert torch.equal(started(old.state_dict(), new)["classifier.weight"], head)


def test_files_that_cannot_be_meant(tmp_path):
    llama().save_pretrained(tmp_path, max_shard_size="40KB")
    with pytest.raises(ap.CheckpointError, match="tied in this model"):
        started(tmp_path, llama(tie_word_embeddings=True))
    with pytest.raises(ap.CheckpointError, match="resize_token_embeddings"):
        started(tmp_path, llama(vocab_size=60))
    with pytest.raises(ap.CheckpointError, match="fills nothing"):
        started(tmp_path, mlp())
    (tmp_path / "model.safetensors.index.json").unlink()
    (first := min(tmp_path.glob("model-*"))).unlink()
    with pytest.raises(ap.CheckpointError, match=first.name):
        started(tmp_path, llama())
    values = dict(mlp().state_dict())
    values |= {"0.weight": values["0.weight"].to(torch.float8_e4m3fn), "0.weight_scale_inv": torch.ones(1)}
    with pytest.raises(ap.CheckpointError, match="quantized"):
        started(values, mlp())
