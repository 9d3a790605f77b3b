"""A path or a state dict as `startup` gives what the model's own library loads, or an error that names the cause."""

import copy
import re

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers as hf
from safetensors.torch import load_file, save_file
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
        (r"up_proj", False, "hole in the model's body"),
        (r"self_attn", False, "hole in the model's body"),
        (r"embed_tokens", False, "hole in the model's body"),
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


def test_holes_in_models_of_torchs_own_modules():
    def refused(build, change, cause):
        with pytest.raises(ap.CheckpointError, match=cause):
            started({change(key): value for key, value in build().state_dict().items() if change(key)}, build())

    def widening():
        return nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 4), nn.Linear(4, 5))

    refused(widening, lambda key: not key.startswith("1.") and key, "gap in a stack")
    refused(lambda: nn.TransformerEncoderLayer(4, 2, 8), lambda key: "linear1" not in key and key, "model's body")
    refused(mlp, lambda key: "module." + key.replace("1.0.", "1.dense."), "other keys than the model")


def test_what_a_user_or_a_setting_adds_to_every_layer_stays_new(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    hf.BertForMaskedLM(hf.BertConfig(**sizes, vocab_size=9)).save_pretrained(tmp_path)
    model = hf.BertModel(hf.BertConfig(**sizes, vocab_size=9, is_decoder=True, add_cross_attention=True))
    for layer in model.encoder.layer:
        layer.output.adapter = nn.Linear(8, 8)
    with pytest.warns(ap.AutoparWarning, match="no values for.*crossattention"):
        started(tmp_path, copy.deepcopy(model))
    with pytest.warns(ap.AutoparWarning, match="no values for.*embeddings"):
        started({key: value for key, value in model.state_dict().items() if "adapter" in key}, model)


@pytest.mark.parametrize(
    "options", [{"use_dora": True}, {"init_lora_weights": "pissa"}, {"trainable_token_indices": [1]}], ids=str
)
def test_a_base_cannot_come_after_the_adapter_that_was_computed_from_it(options):
    with pytest.raises(ap.CheckpointError, match="from which peft has computed"):
        started(llama().state_dict(), with_lora(llama().float(), **options))
    saved = with_lora(llama().float(), **options)
    assert_starts_as(saved, saved.state_dict(), with_lora(llama().float(), **options))


def test_no_part_of_an_adapter_is_dropped(tmp_path):
    peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules="all-linear")).save_pretrained(tmp_path)
    with pytest.raises(ap.CheckpointError, match="parts that the model lacks"):
        started(tmp_path, with_lora(llama()))


def test_an_old_folder_has_stale_buffers_and_other_files(tmp_path):
    saved = llama()
    stale = {f"model.{at}rotary_emb.inv_freq": torch.ones(1) for at in ("", "layers.0.self_attn.")}
    torch.save(saved.state_dict() | stale, tmp_path / "pytorch_model.bin")
    save_file(llama().state_dict(), tmp_path / "ema.safetensors")
    saved.config.save_pretrained(tmp_path)
    assert_starts_as(saved, tmp_path, llama())
    with pytest.warns(ap.AutoparWarning, match="^startup has no values for.*lora_A"):
        started(tmp_path, with_lora(llama()))


def test_ddps_prefix_before_names_that_transformers_or_a_hook_converts(tmp_path):
    def prefixed(values):
        torch.save({f"module.{key}": value for key, value in values.items()}, tmp_path / "ddp.pt")
        return tmp_path / "ddp.pt"

    (saved := ZOO["Mixtral"].make(1)).save_pretrained(tmp_path)
    assert_starts_as(saved, prefixed(load_file(tmp_path / "model.safetensors")), ZOO["Mixtral"].make(1))
    saved, model = mlp(), mlp()
    nn.utils.parametrizations.weight_norm(saved[0]), nn.utils.parametrizations.weight_norm(model[0])
    older = {"0.parametrizations.weight.original0": "0.weight_g", "0.parametrizations.weight.original1": "0.weight_v"}
    assert_starts_as(saved, prefixed({older.get(key, key): each for key, each in saved.state_dict().items()}), model)


def test_a_trainers_file(tmp_path):
    values = (saved := llama()).state_dict()
    for number, file in enumerate(
        [{"net": values, "loss": torch.ones(())}, {"model": {"size": 1}, "state_dict": values}]
    ):
        torch.save(file, tmp_path / f"{number}.pt")
        assert_starts_as(saved, tmp_path / f"{number}.pt", llama())
    with pytest.raises(ap.CheckpointError, match="keys of the whole model"):
        started({"model": values}, llama())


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
