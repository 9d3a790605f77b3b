"""`program.gathered()` and `program.save_weights`."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import autopar as ap
from autopar.runtime.state.release import Released
from autopar.runtime.weights import saving
from tests.program.test_ordinary_loop import PLANS, TP, Net, assert_same_gradients, batch, pair


def stepping(plan):
    plain = Net()
    model, (mesh, specs, strategy) = copy.deepcopy(plain), PLANS[plan]
    own, optimizer = (torch.optim.AdamW(each.parameters(), lr=0.05) for each in (plain, model))
    program = ap.parallelize(model, None, model, mesh=mesh, specs=specs, strategy=strategy, optimizer=optimizer)

    def step():
        x = batch()
        own.zero_grad()
        plain(x)["loss"].backward()
        own.step()
        program.step(x)

    step()
    return plain, model, program, step


@pytest.mark.parametrize("plan", ["zero3", "pipeline"])
def test_changes_to_gathered_weights_are_kept_with_the_optimizers_state(plan):
    plain, model, program, step = stepping(plan)
    with pytest.raises(KeyError), program.gathered():
        with program.gathered():
            torch.testing.assert_close(model.state_dict(), plain.state_dict())
        for each in (plain, model):
            each.up.weight.data.mul_(2)
        step()
        for each in (plain, model):
            each.down.weight.data.neg_()
        plain.up.bias.data.fill_(1)
        model.up.bias = nn.Parameter(torch.ones_like(model.up.bias))
        raise KeyError
    assert all(isinstance(each, Released) for each in model.parameters())
    step()
    torch.testing.assert_close(program.state_dict(), plain.state_dict())
    assert program.compiles == 1


def test_gradients_and_a_waiting_backward_survive_gathering():
    plain, model, program = pair("zero3")
    for x in (batch(), batch()):
        plain(x)["loss"].backward()
        loss = program(x)["loss"]
        with program.gathered():
            torch.testing.assert_close(model(x), plain(x))
        loss.backward()
    assert_same_gradients(model, plain)


def test_gradients_may_be_cleared_and_stepped_while_gathered():
    plain, model, program = pair("zero3")
    optimizers = [torch.optim.AdamW(each.parameters(), lr=0.1) for each in (plain, model)]
    for x in (batch(), batch()):
        for call in (plain, program):
            call(x)["loss"].backward()
        with program.gathered():
            for each, optimizer in zip((plain, model), optimizers):
                each.up.zero_grad()
                optimizer.step()
            torch.testing.assert_close(model.state_dict(), plain.state_dict())
        assert_same_gradients(model, plain)


def test_a_gathered_module_is_plain_but_refuses_backward_and_other_shapes():
    first, second = (ap.wrap(Net(), mesh=ap.Mesh(tp=2), specs=TP) for _ in range(2))
    with ap.program_of(first).gathered():
        loss = first(batch())["loss"]
        second(batch())
        assert torch.autograd.grad(loss, first.up.weight, retain_graph=True)[0].any()
    assert [ap.program_of(each).compiles for each in (first, second)] == [0, 1]
    with pytest.raises(ap.PlanError, match="forward inside gathered"):
        loss.backward()
    with pytest.raises(ap.SpecError, match=r"side\.weight.*another shape"), ap.program_of(second).gathered():
        second.side = nn.Linear(6, 3).double()


def test_saved_weights_replace_an_earlier_save_but_no_file_of_the_users(tmp_path, monkeypatch):
    plain, _, program, step = stepping("zero2 with tp")
    program.save_weights(tmp_path)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), dict(plain.state_dict()))
    step()
    with monkeypatch.context() as patch:
        patch.setattr(saving, "FILE_BYTES", (700, 700))
        program.save_weights(tmp_path)
    assert not (tmp_path / "model.safetensors").exists()
    fresh = Net()
    torch.testing.assert_close(ap.parallelize(fresh, tmp_path, fresh).state_dict(), plain.state_dict())
    (tmp_path / "model.safetensors.index.json").write_text("mine")
    with pytest.raises(ap.CheckpointError, match="left alone"):
        program.save_weights(tmp_path)


def test_one_module_or_what_is_trained_is_saved_alone(tmp_path):
    teacher, student = Net().requires_grad_(False), Net()
    expected = copy.deepcopy(student.state_dict())
    program = ap.parallelize(student, None, {"teacher": teacher, "student": student}, mesh=ap.Mesh(pp=2))
    program.evaluate(batch())
    for module in (student, "student"):
        program.save_weights(tmp_path, module)
        torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), dict(expected))
    program.save_weights(tmp_path, trained_only=True)
    assert load_file(tmp_path / "model.safetensors").keys() == {f"student.{name}" for name in expected}
    with pytest.raises(ap.SpecError, match="no module among params"):
        program.save_weights(tmp_path, Net())


@pytest.mark.long
def test_transformers_and_peft_open_the_folder(tmp_path, monkeypatch):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    monkeypatch.setattr(saving, "FILE_BYTES", (9000, 9000))
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    ids, auto = torch.randint(32, (2, 5)), transformers.AutoModelForCausalLM
    for config in (transformers.MixtralConfig(**sizes), transformers.LlamaConfig(**sizes, tie_word_embeddings=True)):
        plain = auto.from_config(config).eval()
        program = ap.program_of(model := ap.wrap(copy.deepcopy(plain), mesh=ap.Mesh(tp=2)))
        program.save_weights(tmp_path)
        torch.testing.assert_close(auto.from_pretrained(tmp_path)(ids).logits, plain(ids).logits)
        torch.testing.assert_close(ap.parallelize(model, tmp_path, model).state_dict(), plain.state_dict())
    with program.gathered():
        assert torch.equal(*(each.generate(ids, max_new_tokens=3) for each in (model, plain)))
    lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, modules_to_save=["norm"])
    adapted = peft.get_peft_model(plain, lora)
    expected = adapted(ids).logits
    ap.wrap(adapted)(ids)
    ap.program_of(adapted).save_weights(tmp_path / "adapter", trained_only=True)
    opened = peft.PeftModel.from_pretrained(auto.from_pretrained(tmp_path), tmp_path / "adapter")
    torch.testing.assert_close(opened(ids).logits, expected)


def change_and_save_on_ranks(folder):
    def rename(module, saved, prefix, metadata):
        saved["turned"] = saved.pop("side.weight").t().half()

    model = ap.wrap(Net(), strategy=ap.Strategy(zero=3))
    program = ap.program_of(model)
    model(batch())
    with program.gathered(), torch.no_grad():
        if ap.rank() == 1:
            model(batch(3))
            model.up.weight.fill_(7)
    assert (program.state_dict()["up.weight"] == 7).all()
    with pytest.raises(ap.PlanError, match="different ways"), program.gathered():
        model.up.weight.data.fill_(ap.rank())
    expected = dict(program.state_dict())
    rename(model, expected, "", None)
    model.register_state_dict_post_hook(rename)
    program.save_weights(folder)
    torch.testing.assert_close(load_file(folder / "model.safetensors"), expected)
    with pytest.raises(ap.CheckpointError, match="cannot be written"):
        program.save_weights(folder / "model.safetensors")


@pytest.mark.long
def test_one_ranks_change_reaches_all_and_different_changes_are_an_error(tmp_path):
    ap.launch(change_and_save_on_ranks, 2, args=(tmp_path,))
