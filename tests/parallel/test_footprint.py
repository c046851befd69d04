"""No strategy makes a real tensor of a weight's size."""

import pytest
import torch

import fxsize


@pytest.mark.parametrize("parallel", ["ddp", "zero1", "fsdp"])
def test_weights_far_beyond_this_machines_memory(parallel):
    with torch.device("meta"):
        model = torch.nn.Sequential(*(torch.nn.Linear(2**20, 2**20) for _ in range(2)))
    result = fxsize.budget(model, (1, 2**20), parallel=parallel, world_size=2)
    assert result.checkpoint_file_bytes == pytest.approx(3 * 4 * result.total_params, rel=1e-3)
