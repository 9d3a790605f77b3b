import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import autopar as ap
from autopar.cli import main
from tests.runtime.checkpoint.runs import SAME, Model, Run


def test_the_plain_model_loads_the_result(tmp_path, capsys):
    run = Run("both")
    run.train(0)
    run.save(tmp_path / "checkpoint")
    assert main(["convert", str(tmp_path / "checkpoint"), str(tmp_path / "out.safetensors")]) == 0
    plain = Model().double()
    plain.load_state_dict(load_file(tmp_path / "out.safetensors"))
    assert_close(plain.state_dict(), run.program.state_dict(), **SAME)
    assert main(["convert", str(tmp_path), str(tmp_path / "other")]) == 1
    assert "is not an autopar checkpoint" in capsys.readouterr().err


def test_from_hugging_face_and_back(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=11, n_positions=4, n_embd=4, n_layer=1, n_head=2)
    plain = transformers.GPT2LMHeadModel(config)
    plain.transformer.save_pretrained(tmp_path / "base", max_shard_size=500)
    assert (tmp_path / "base" / "model.safetensors.index.json").exists()
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(config)
    program = ap.parallelize(lambda ids: model(ids, labels=ids).loss, tmp_path / "base", model, mesh=ap.Mesh(dp=2))
    program.save(tmp_path / "checkpoint")
    config.save_pretrained(tmp_path / "out")
    assert main(["convert", str(tmp_path / "checkpoint"), str(tmp_path / "out")]) == 0
    back = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "out")
    assert_close(back.state_dict(), plain.state_dict(), **SAME)
    assert back.lm_head.weight is back.transformer.wte.weight
