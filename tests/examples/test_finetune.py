import re
import sys

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig, PreTrainedTokenizerFast

from examples import finetune

WORDS = ["<end>", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
SHARED = {"vocab_size": len(WORDS), "bos_token_id": 0, "eos_token_id": 0, "num_hidden_layers": 1, "hidden_size": 24}
CONFIGS = {
    "gpt2": GPT2Config(n_head=2, **SHARED),
    "llama": LlamaConfig(num_attention_heads=6, num_key_value_heads=3, intermediate_size=32, **SHARED),
}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the example on a tiny random model, and on rows of which some are padded and some are cut."""

    def run(family, *flags):
        AutoModelForCausalLM.from_config(CONFIGS[family]).save_pretrained(tmp_path / "model")
        tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<end>"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(tmp_path / "model")
        (tmp_path / "text").write_text("\n\n".join(" ".join(WORDS[start:]) for start in range(1, 6)))
        monkeypatch.chdir(tmp_path)
        common = ["--model", "model", "--text", "text", "--steps", "3", "--length", "8", "--lr", "1e-2"]
        monkeypatch.setattr(sys, "argv", ["finetune.py", *common, *flags])
        finetune.main()
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize("axis", ["dp", "tp"])
def test_follows_one_device_and_saves_for_plain_transformers(run, family, axis):
    output = run(family, f"--{axis}", "2", "--check", "--output", "tuned")
    assert f"all_reduce@{axis}" in output
    assert "saved model" in output
    assert "the losses agree" in output


def test_learns_with_dropout_on(run):
    before, after = re.search(r"(\S+) before training, (\S+) after", run("gpt2", "--dp", "2", "--tp", "2")).groups()
    assert float(after) < float(before)


def test_check_fails_on_a_difference(run, monkeypatch):
    check = finetune.check
    monkeypatch.setattr(finetune, "check", lambda *args: check(*args[:-1], args[-1] + 0.01))
    with pytest.raises(SystemExit, match="the losses differ"):
        run("gpt2", "--check")


def test_missing_text_is_a_usage_error(run, capsys):
    with pytest.raises(SystemExit):
        run("gpt2", "--text", "missing")
    assert "argument --text" in capsys.readouterr().err
