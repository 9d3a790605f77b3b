"""Models whose Python reads from the batch where its images are."""

import pytest
import torch
import transformers as hf

import autopar as ap
from tests.models.families import FLOAT32_INSIDE
from tests.support import assert_matches_one_device, randn


@pytest.mark.long
def test_qwen2_vl_takes_its_image_grids_from_the_batch():
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    text = {"vocab_size": 12, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "use_cache": False}
    config = hf.Qwen2VLConfig(
        text_config=text | {"num_attention_heads": 1, "num_key_value_heads": 1, "rope_parameters": rope},
        vision_config={"depth": 1, "embed_dim": 8, "hidden_size": 8, "num_heads": 1, "patch_size": 1},
        image_token_id=11,
    )

    def loss(model, ids, pixels, grids):
        images = {"pixel_values": pixels, "image_grid_thw": grids, "mm_token_type_ids": (ids == 11).int()}
        return model(input_ids=ids, **images).logits.square().mean()

    ids = torch.tensor([[3, 11, 11, 4], [5, 6, 11, 7]])
    batch = ids, randn(12, 6), torch.tensor([[1, 2, 4], [1, 2, 2]])
    model = hf.Qwen2VLForConditionalGeneration(config).double()
    program = assert_matches_one_device(model, loss, [batch, batch], ap.Mesh(dp=2), tolerance=FLOAT32_INSIDE)
    assert program.compiles == 2  # The first call finds no `rope_deltas` in the model.
