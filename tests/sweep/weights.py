"""Saves each of transformers' architectures at a tiny size, and compares `startup=folder` with `from_pretrained`."""

import contextlib
import copy
import sys
import tempfile
import warnings
from collections import Counter

import torch
import transformers as hf
from transformers.models.auto import modeling_auto

import autopar as ap

TINY = {"hidden_size": 32, "intermediate_size": 24, "moe_intermediate_size": 16, "ffn_dim": 24, "head_dim": 16}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 2, "depth": 2, "vocab_size": 64}
TINY |= {
    "num_experts": 12,
    "num_local_experts": 12,
    "n_routed_experts": 12,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
}
TINY |= {"first_k_dense_replace": 1, "decoder_layers": 2, "encoder_ffn_dim": 24, "decoder_ffn_dim": 24}
MOST_PARAMETERS = 3e7
KINDS = ("MODEL", "MODEL_FOR_IMAGE_CLASSIFICATION", "MODEL_FOR_CAUSAL_LM", "MODEL_FOR_IMAGE_TEXT_TO_TEXT")


def moved(model):
    """So that no new model has any of its values, not even a norm's ones."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter)) if parameter.is_floating_point() else None
    return model


def shrunk(config):
    for name, value in TINY.items():
        with contextlib.suppress(Exception):
            if type(getattr(config, name)) is int:
                setattr(config, name, value)
    for name, value in list(vars(config).items()):
        if isinstance(value, hf.PretrainedConfig):
            shrunk(value)
        elif name.endswith("layer_types") and isinstance(value, list):
            setattr(config, name, [value[0], value[-1]])
    return config


def verdict(model_type, name):
    with tempfile.TemporaryDirectory() as folder:
        try:
            kind, config = getattr(hf, name), shrunk(hf.AutoConfig.for_model(model_type))
            with torch.device("meta"):
                assert sum(each.numel() for each in kind(copy.deepcopy(config)).parameters()) < MOST_PARAMETERS
            saved = moved(kind(config))
            saved.save_pretrained(folder)
            loaded, report = kind.from_pretrained(folder, output_loading_info=True)
            assert not report["missing_keys"]
            model = kind(copy.deepcopy(loaded.config))
        except Exception:
            return "not built"
        try:
            found = ap.parallelize(lambda x: x, folder, model, mesh=ap.Mesh(dp=2), device="cpu").state_dict()
        except ap.AutoparError as error:
            print(name, error)
            return "refused"
    before = saved.state_dict()
    wanted = {key: value for key, value in loaded.state_dict().items() if torch.equal(value, before[key])}
    wrong = [key for key, value in wanted.items() if not torch.equal(found[key], value)]
    print(name, "is wrong in", wrong[:3]) if wrong else None
    return "wrong" if wrong else "equal"


def main(model_types):
    hf.logging.set_verbosity(hf.logging.CRITICAL)
    hf.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    names = {key: name for kind in KINDS for key, name in getattr(modeling_auto, f"{kind}_MAPPING_NAMES").items()}
    counts = Counter(verdict(key, names[key]) for key in model_types or names if isinstance(names[key], str))
    print(dict(counts))
    return bool(counts["wrong"] or counts["refused"])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
