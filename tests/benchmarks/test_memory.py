import os
import sys

import pytest
import torch

from benchmarks import memory


@pytest.mark.parametrize(("stage", "copies"), [(1, 2 + 2 / 4), (2, 1 + 3 / 4), (3, 4 / 4)])
def test_the_arithmetic_of_each_stage(stage, copies):
    model = memory.Size(64, 3).on_meta()
    rest = memory.activation_bytes(model, 1) + 2 * memory.weight_bytes(model.blocks[0])
    assert memory.arithmetic(model, stage, 4) == copies * memory.weight_bytes(model) + rest


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_shared_pages_count_though_this_rank_has_not_touched_them():
    def untouched():
        return memory.peak_bytes() - memory.status_bytes("VmHWM")

    before = untouched()
    with open(os.memfd_create("test"), "rb") as file:
        segment = torch.from_file(f"/proc/self/fd/{file.fileno()}", shared=True, size=2**26, dtype=torch.uint8)
        assert untouched() - before == pytest.approx(segment.nbytes, rel=0.1)
