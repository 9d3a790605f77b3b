"""Supervised fine-tuning with TRL's SFTTrainer. One line puts it on a mesh.

autopar run -n 2 examples/sft.py --zero 3 --output tuned
autopar run -n 2 examples/sft.py --tp 2 --lora --data chats.jsonl
python examples/sft.py --tiny --tp 2
"""

import argparse
import tempfile
from typing import Any

import torch
from datasets import Dataset
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

import autopar as ap
import autopar.hf


def main() -> None:
    args = parse_args()
    torch.manual_seed(0)
    data = Dataset.from_json(args.data) if args.data else sums()
    if args.tiny:
        model, tokenizer = tiny_model(data)
    else:
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(args.model)
    with tempfile.TemporaryDirectory() as scratch:
        settings = SFTConfig(
            args.output or scratch,
            use_cpu=not torch.cuda.is_available(),
            bf16=torch.cuda.is_available(),
            max_steps=args.steps,
            learning_rate=args.lr,
            per_device_train_batch_size=args.batch,
            logging_steps=1,
            save_strategy="no",
        )
        trainer = SFTTrainer(
            model, settings, train_dataset=data, processing_class=tokenizer, peft_config=lora() if args.lora else None
        )
        autopar.hf.parallelize(trainer, mesh=ap.Mesh(dp=-1, tp=args.tp), strategy=ap.Strategy(zero=args.zero))
        trainer.train()
        if args.output:
            trainer.save_model()


def sums() -> Dataset:
    """Chats of many lengths, in which the user asks for a sum."""
    terms = [range(first, first + count) for first in range(1, 33) for count in range(2, 10)]
    prompts = [[{"role": "user", "content": f"What is {' + '.join(map(str, each))}?"}] for each in terms]
    answers = [[{"role": "assistant", "content": f"The sum is {sum(each)}."}] for each in terms]
    return Dataset.from_dict({"prompt": prompts, "completion": answers})


def tiny_model(data: Dataset) -> tuple[Any, Any]:
    """An untrained model, which needs no download."""
    pieces = ByteLevelBPETokenizer()
    pieces.train_from_iterator(map(str, data), vocab_size=320, show_progress=False, special_tokens=["<end>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=pieces, eos_token="<end>")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}<end>{% endfor %}"
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), bos_token_id=None, eos_token_id=0, **sizes)
    return AutoModelForCausalLM.from_config(config), tokenizer


def lora() -> Any:
    from peft import LoraConfig

    return LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--tiny", action="store_true", help="an untrained model of 2 layers instead")
    parser.add_argument("--data", help="JSON lines, in a format that SFTTrainer takes; by default, chats about sums")
    parser.add_argument("--output", help="a folder for the trained model")
    parser.add_argument("--lora", action="store_true", help="train adapters only; needs peft")
    parser.add_argument("--tp", type=int, default=1, help="ranks for tensor parallelism; the others are data ranks")
    parser.add_argument("--zero", type=int, default=0, choices=range(4))
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=2, help="rows for each data rank")
    parser.add_argument("--lr", type=float, default=1e-4)
    return parser.parse_args()


if __name__ == "__main__":
    main()
