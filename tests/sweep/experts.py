"""Trains each of transformers' mixtures of experts at a tiny size, with its experts cut on dp=2.

python -m tests.sweep.experts [--whole] [MODEL_TYPE ...]
"""

import copy
import inspect
import re
import sys
import warnings
from collections import Counter

import torch
import transformers as hf
from transformers.models.auto import modeling_auto

import autopar as ap
from autopar.ir.kernels import ROUTED
from autopar.ir.nodes import op_name, operands
from autopar.ir.reasons import RowsTravel
from tests.models.families import text_batch, text_loss
from tests.passes.experts.styles import recognized
from tests.support import assert_matches_one_device, collective_counts
from tests.sweep.lengths import FLOAT32, gentle
from tests.sweep.weights import MOST_PARAMETERS, shrunk

KINDS = ("MODEL_FOR_IMAGE_TEXT_TO_TEXT", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM", "MODEL_FOR_CAUSAL_LM")
SMALL = {"num_experts": 9, "moe_num_experts": 6, "num_local_experts": 6, "n_routed_experts": 6, "n_group": 3}
SMALL |= {"topk_group": 1, "moe_k": 2, "moe_topk": 2, "top_k_experts": 2, "num_experts_per_token": 2, "moe_top_k": 2}
SMALL |= {"zero_expert_num": 2, "expert_ffn_hidden_size": 8, "shared_expert_intermediate_size": 8, "head_dim": 8}
SMALL |= {"num_dense_layers": 1, "moe_layer_start_index": 0, "sparse_step": 1, "num_layers": 2, "depth": 1}
SMALL |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "qk_head_dim": 16, "v_head_dim": 8, "kv_lora_rank": 8}
SMALL |= {"q_lora_rank": 8, "index_head_dim": 16, "index_n_heads": 2, "ffn_hidden_size": 24, "d_model": 32, "d_ff": 24}
SMALL |= {"num_experts_per_tok": 2, "n_shared_experts": 1, "moe_intermediate_size": 16}
SMALL |= {"index_kv_heads": 1, "sliding_window": 4, "mamba_n_heads": 8, "mamba_d_head": 8, "moe_hidden_size": 16}
SMALL |= {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8, "decoder_sparse_step": 1}
SMALL |= {"encoder_sparse_step": 1}
LAYERS = {"mlp_only_layers": [], "mlp_layer_types": ["sparse"] * 2, "layer_types": ["full_attention"] * 2}


def has_experts(kind):
    return re.search(
        r"(?m)^class \w*(Experts|Mo[eE]\w*Block|MoE|SparseMLP)\(", inspect.getsource(inspect.getmodule(kind))
    )


def with_few_experts(config):
    """Some configs leave these sizes open, or have no experts in their first layers."""
    for name, value in SMALL.items():
        if name in vars(config) and type(vars(config)[name]) in (int, type(None)):
            setattr(config, name, value)
    for name, value in LAYERS.items():
        if name in vars(config) and (name.startswith("mlp_") or not vars(config)[name]):
            setattr(config, name, value)
    for switch in {"enable_moe_block", "is_moe"} & vars(config).keys():
        setattr(config, switch, True)
    for value in vars(config).values():
        if isinstance(value, hf.PretrainedConfig):
            with_few_experts(value)
    if "mrope_section" in (rope := getattr(config, "rope_parameters", None) or {}):
        rope |= {"mrope_section": [1, 1, 2], "partial_rotary_factor": 1.0}
    return config


def built(model_type, kind, batch):
    """Raises if plain torch cannot train it."""
    errors = []
    for shrink in (lambda config: with_few_experts(shrunk(config)), shrunk):
        try:
            config = shrink(hf.AutoConfig.for_model(model_type))
            config = (
                config if hasattr(config, "vocab_size") or "ForCausalLM" not in kind.__name__ else config.text_config
            )
            config.use_cache, config.decoder_start_token_id = False, 0
            with torch.device("meta"):
                assert sum(each.numel() for each in kind(copy.deepcopy(config)).parameters()) < MOST_PARAMETERS
            model = kind(config).eval()
            (loss := text_loss(copy.deepcopy(model), *batch)).backward()
            assert loss.isfinite()
            return model
        except Exception as error:
            errors.append(error)
    raise errors[0]


def experts_cut(model):
    return {
        f"{prefix}.{name}": ("dp", None, None)
        for prefix, module in model.named_modules()
        for name, weight in module.named_parameters(recurse=False)
        if weight.ndim == 3 and "expert" in prefix
    }


def verdict(model_type, kind, cuts):
    torch.manual_seed(0)
    batch = text_batch(4, 7)
    try:
        model = built(model_type, kind, batch)
    except Exception as error:
        return "not built", repr(error)[:100]
    try:
        options = {"optimizer": gentle, "tolerance": FLOAT32, "device": "cpu"}
        options["specs"] = experts_cut(model) if cuts else None
        program = assert_matches_one_device(model, text_loss, [batch], ap.Mesh(dp=2), **options)
    except (ap.TraceError, ap.PlanError) as error:
        return "refused", error
    except Exception as error:
        return "wrong", repr(error)
    nodes = recognized(program).fx.nodes
    layers = {operands(node)[-1] for node in nodes if node.target in ROUTED}
    is_sorted = any(op_name(each.target) == "searchsorted" for ids in layers for each in (ids, *operands(ids)))
    outcome = "still sorted" if is_sorted else "routed" if layers else "equal, with no routed op"
    ways = Counter(each.cause.way for each in program.collectives(0) if isinstance(each.cause, RowsTravel))
    # Where an id may name no expert, a flag for each row travels too.
    count, flags = len(layers), sum(ids.target is torch.ops.aten.clamp.default for ids in layers)
    if cuts and outcome == "routed" and ways != {"counts": count, "there": 2 * count + flags, "back": 2 * count}:
        outcome = "other traffic"
    return outcome, f"{len(layers)} layers, {dict(collective_counts(program, 'dp'))}"


def main(model_types, cuts):
    hf.logging.set_verbosity(hf.logging.CRITICAL)
    warnings.simplefilter("ignore")
    names = {key: name for kind in KINDS for key, name in getattr(modeling_auto, f"{kind}_MAPPING_NAMES").items()}
    counts = Counter()
    for key in model_types or sorted(names):
        if (kind := getattr(hf, names[key], None)) and has_experts(kind):
            outcome, details = verdict(key, kind, cuts)
            counts[outcome] += 1
            print(f"{key}: {outcome}, {details}", flush=True)
    print(dict(counts))
    return int(counts["wrong"] + counts["still sorted"] + counts["other traffic"] > 0)


if __name__ == "__main__":
    sys.exit(main([each for each in sys.argv[1:] if each != "--whole"], cuts="--whole" not in sys.argv))
