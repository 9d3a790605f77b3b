"""Trains each of transformers' language models at a tiny size, on rows and lengths that change, as plain torch does.

python -m tests.sweep.lengths [MODEL_TYPE ...]
"""

import copy
import random
import sys
import warnings
from collections import Counter

import torch
import transformers as hf
from transformers.models.auto import modeling_auto

import autopar as ap
from tests.models.families import text_batch, text_loss
from tests.support import assert_matches_one_device
from tests.sweep.weights import MOST_PARAMETERS, shrunk

KINDS = ("MODEL_FOR_MASKED_LM", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM", "MODEL_FOR_CAUSAL_LM")
SIZES = [(4, 7), (6, 6), (5, 13), (8, 9)]
"""The first symbols are traced where the rows equal the length."""
FLOAT32 = {"rtol": 1e-3, "atol": 1e-4}
"""Many of these models have no float64."""


def gentle(params):
    """With larger steps some models amplify rounding a thousandfold in a few of them, in plain torch too."""
    return torch.optim.SGD(params, lr=1e-3, momentum=0.5)


def built(model_type, name, batches):
    """In eval mode, since dropout draws other numbers than torch's. Raises if plain torch cannot train it."""
    kind, config = getattr(hf, name), shrunk(hf.AutoConfig.for_model(model_type))
    config.use_cache, config.decoder_start_token_id = False, 0
    with torch.device("meta"):
        empty = kind(copy.deepcopy(config))
    assert sum(each.numel() for each in (*empty.parameters(), *empty.buffers())) < MOST_PARAMETERS
    model = kind(config).eval()
    for batch in batches:
        loss = text_loss(copy.deepcopy(model), *batch)
        loss.backward()
        assert loss.isfinite()
    return model


def verdict(model_type, name):
    torch.manual_seed(0)
    batches = [text_batch(*sizes) for sizes in SIZES]
    try:
        model = built(model_type, name, batches)
    except Exception as error:
        return "not built", type(error).__name__
    try:
        options = {"optimizer": gentle, "tolerance": FLOAT32, "device": "cpu"}
        program = assert_matches_one_device(model, text_loss, batches, ap.Mesh(dp=2), **options)
    except (ap.TraceError, ap.PlanError) as error:
        return "refused", error
    except Exception as error:
        return "wrong", error
    return "equal", f"{program.compiles} compiles"


def main(model_types):
    hf.logging.set_verbosity(hf.logging.CRITICAL)
    warnings.simplefilter("ignore")
    names = {key: name for kind in KINDS for key, name in getattr(modeling_auto, f"{kind}_MAPPING_NAMES").items()}
    counts = Counter()
    # Shuffled, so that a run that is cut short has seen many families.
    for key in model_types or random.Random(0).sample(sorted(names), len(names)):
        outcome, details = verdict(key, names[key])
        counts[outcome] += 1
        print(f"{key}: {outcome}, {details}", flush=True)
    print(dict(counts))
    return bool(counts["wrong"])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
