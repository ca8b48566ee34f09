"""vLLM gives the KV cache all the memory that its dummy batch left free, so no later batch may need more."""

from math import prod

import pytest
import torch
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.encoder_budget import MultiModalBudget
from vllm.multimodal.utils import group_and_batch_mm_kwargs

from tests.soak.engine import loaded
from tests.support.observers import Observer
from vllm_ascend_vit.devices.cpu import Cpu
from vllm_ascend_vit.settings import Settings

# The largest image has 256 tokens.
CASES = {
    "the step is no multiple of an image": {"max_num_batched_tokens": 500, "limit_mm_per_prompt": {"video": 0}},
    "small dummies, and an image outgrows the step": {
        "max_num_batched_tokens": 16,
        "limit_mm_per_prompt": {"video": 0, "image": {"count": 1, "width": 64, "height": 64}},
    },
}


def dummy_items(config, budget):
    if hasattr(budget, "get_dummy_encoder_profile_inputs"):
        return budget.get_dummy_encoder_profile_inputs()
    # 0.23 has this in its model runner.
    dummies = MULTIMODAL_REGISTRY.get_dummy_mm_inputs(config.model_config, mm_counts={"image": 1})
    return [("image", dummies["mm_kwargs"]["image"][0])] * budget.mm_max_items_per_batch["image"]


def peak(model, pixels, grids):
    with Observer() as observer:
        model.embed_multimodal(pixel_values=pixels.clone(), image_grid_thw=grids)  # the input is on the device too
    return observer.peak_bytes


def profile_then_fill(checkpoint, plan, **options):
    """The dummy batch's tokens, the scheduler's budget, the peak that vLLM sees and those of full batches."""
    Cpu.row_tile = None  # as on an accelerator
    with loaded(checkpoint, max_num_seqs=2, **options) as (model, config, _):
        model.takeover.towers["tower"].runner.settings = Settings(plan=plan)
        budget = MultiModalBudget(config, MULTIMODAL_REGISTRY)
        ((_, _, dummy),) = group_and_batch_mm_kwargs(dummy_items(config, budget))
        pixels, tokens = dummy["pixel_values"], budget.get_encoder_budget()
        shown = peak(model, pixels, dummy["image_grid_thw"])

        one_frame, many_frames = [[1, 4, tokens]], [[1, 2, 2]] * tokens
        uneven = [[1, 2, 2 * tokens - 32], [1, 8, 8]]
        later = [
            peak(model, pixels.new_zeros(sum(map(prod, grids)), pixels.shape[1]), torch.tensor(grids))
            for grids in (one_frame, many_frames, uneven)
        ]
        return len(pixels) // 4, tokens, shown, later


@pytest.mark.parametrize("plan", ["auto", "whole", "shared"])
@pytest.mark.parametrize("case", CASES)
def test_the_dummy_batch_shows_the_peak_of_a_full_one(on_two_ranks, checkpoint, case, plan):
    for dummy_tokens, budget, shown, later in on_two_ranks(profile_then_fill, checkpoint, plan, **CASES[case]):
        assert dummy_tokens < budget
        assert max(later) <= shown
