"""Tiny trainers with rows of changing length, and what a run leaves behind."""

import random
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

import autopar as ap
import autopar.hf

WORDS = ["<pad>", "<eos>", *(f"w{index}" for index in range(46))]
TP = {"*[qkv]_proj*.weight": ("tp", None), "*up_proj.weight": ("tp", None), "*embed_tokens.weight": ("tp", None)}
SETTINGS = {
    "use_cpu": True,
    "report_to": [],
    "disable_tqdm": True,
    "max_steps": 4,
    "logging_steps": 1,
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "learning_rate": 1e-2,
    "adam_epsilon": 1e-4,  # Adam would blow up the rounding of a gradient that is all but zero.
    "max_grad_norm": 0.5,
    "save_strategy": "no",
}


def llama(**changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS), pad_token_id=0, bos_token_id=None, eos_token_id=1, **sizes | changes
    )
    config.tie_word_embeddings, config.initializer_range = True, 0.2
    return transformers.LlamaForCausalLM(config)


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def texts(count, seed):
    draws = random.Random(seed)
    return [" ".join(draws.choices(WORDS[2:], k=draws.randint(3, 20))) + " " for _ in range(count)]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def count_rows(prediction):
    return {"rows": len(prediction.label_ids), "labels": sum(int(row.clip(0).sum()) for row in prediction.label_ids)}


def make(kind, folder, lora=False, stream=False, pretrained=False, model=None, **settings):
    """`kind` is "plain", "sft" or "dpo"."""
    settings = SETTINGS | {"output_dir": str(folder)} | settings
    words, model = tokenizer(), llama(**model or {})
    if pretrained:
        model.save_pretrained(start := Path(folder, "start"))
        model = transformers.AutoModelForCausalLM.from_pretrained(start)
    if lora:
        import peft

        config = peft.LoraConfig(r=2, target_modules=["o_proj", "down_proj"], task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, config)
    if kind == "plain":
        padding = {"padding": "max_length", "max_length": 20} if stream else {}
        train, held_out = ([dict(words(text, **padding)) for text in texts(count, count)] for count in (24, 5))
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(include_num_input_tokens_seen="all", **settings),
            transformers.DataCollatorForLanguageModeling(words, mlm=False),
            *(map(Stream, (train * 2, held_out)) if stream else (train, held_out)),
            compute_metrics=count_rows,
        )
    else:
        import datasets
        import trl

        datasets.disable_progress_bars()
        columns = ["prompt", "completion"] if kind == "sft" else ["prompt", "chosen", "rejected"]
        train, held_out = (
            datasets.Dataset.from_dict({name: texts(count, f"{name}{count}") for name in columns}) for count in (22, 5)
        )
        given = {"train_dataset": train, "eval_dataset": held_out, "processing_class": words}
        settings = {"bf16": False} | settings
        if kind == "sft":
            trainer = trl.SFTTrainer(model, args=trl.SFTConfig(**settings), **given)
        else:
            trainer = trl.DPOTrainer(model, None if lora else llama(), args=trl.DPOConfig(**settings), **given)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def outcome(trainer, resume=None, evaluates=True):
    """The logs without their timings, and the saved weights."""
    trainer.train(resume_from_checkpoint=resume)
    if evaluates:
        trainer.evaluate()
    folder = Path(trainer.args.output_dir, "final")
    trainer.save_model(str(folder))
    trainer.accelerator.wait_for_everyone()
    # While the model is its reference, DPO's accuracy is the sign of a rounding error. Its margins are compared.
    left_out = ("runtime", "per_second", "preparation_time", "rewards/accuracies")
    logs = [{key: v for key, v in log.items() if not key.endswith(left_out)} for log in trainer.state.log_history]
    return {"logs": logs, "weights": load_file(next(folder.glob("*.safetensors")))}


def on_mesh(trainer, zero=0, **sizes):
    strategy = ap.Strategy(zero=zero, microbatches=2 if "pp" in sizes else 1)
    specs = TP if "tp" in sizes else None
    return autopar.hf.parallelize(trainer, mesh=ap.Mesh(**sizes), specs=specs, strategy=strategy)


def assert_same(actual, expected, tolerance=2e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
