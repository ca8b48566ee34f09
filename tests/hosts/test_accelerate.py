import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support.checkpoints import random_checkpoint
from tests.support.observers import Observer
from tests.support.towers import pixels_for, relative_error, stock_model
from vllm_ascend_vit import accelerate
from vllm_ascend_vit.settings import Settings

GRIDS = torch.tensor([(1, 4, 6), (2, 2, 4)])


def load(checkpoint):
    return AutoModelForImageTextToText.from_pretrained(checkpoint, dtype=torch.float32)


def prompt(checkpoint):
    rng = np.random.default_rng(0)
    image, video = (rng.integers(256, size=size, dtype=np.uint8) for size in ((96, 160, 3), (4, 64, 96, 3)))
    text = "<|vision_start|><|image_pad|><|vision_end|><|vision_start|><|video_pad|><|vision_end|>What?"
    metadata = [{"fps": 2, "total_num_frames": 4, "frames_indices": [0, 1, 2, 3]}]
    processor = AutoProcessor.from_pretrained(checkpoint)
    return dict(
        processor(
            text=[text],
            images=[image],
            videos=[video],
            video_metadata=metadata,
            do_sample_frames=False,
            return_tensors="pt",
        )
    )


def logits(model, inputs):
    output = model.generate(
        **inputs, max_new_tokens=4, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    return torch.cat(output.logits)


def generate_on(group, checkpoint, inputs):
    model = accelerate(load(checkpoint), group=group)
    model.model.visual.forward.adapter.runner.settings = Settings(plan="shared")
    with Observer() as observer:
        return logits(model, inputs), len(observer.exchanges())


@pytest.mark.parametrize(("ranks", "moe"), [(1, False), (2, False), (3, True)])
def test_generate_works_as_before(groups, tmp_path, ranks, moe):
    checkpoint = random_checkpoint(tmp_path, moe=moe)
    inputs = prompt(checkpoint)
    wanted = logits(load(checkpoint), inputs)
    for got, exchanges in groups.run(ranks, generate_on, checkpoint, inputs):
        assert relative_error(got, wanted) < 1e-4
        assert exchanges >= 12 if ranks > 1 else exchanges == 0


@torch.no_grad()
def test_every_field_of_the_output_matches_and_follows_the_weights(checkpoint):
    stock, ours = load(checkpoint).model.visual, accelerate(load(checkpoint)).model.visual
    for _ in range(2):
        with Observer() as observer:
            got = ours(pixels_for(GRIDS.tolist()), grid_thw=GRIDS)
        with Observer() as stock_observer:
            wanted = stock(pixels_for(GRIDS.tolist()), grid_thw=GRIDS)
        assert "aten::convolution" in set(stock_observer.ops) - set(observer.ops)
        assert got.keys() == wanted.keys()
        for a, b in zip(
            *([x.last_hidden_state, x.pooler_output, *x.deepstack_features] for x in (got, wanted)), strict=True
        ):
            assert relative_error(a, b) < 1e-4
        for weight in (*stock.parameters(), *ours.parameters()):
            weight.data.copy_(weight.flip(0))  # as a weight reload does: same pointer, same version


def test_gradients_and_layer_outputs_still_come_from_transformers(checkpoint):
    visual, pixels = accelerate(load(checkpoint)).model.visual, pixels_for(GRIDS.tolist())
    visual(pixels, grid_thw=GRIDS).pooler_output.sum().backward()
    assert visual.patch_embed.proj.weight.grad.any()
    with torch.no_grad():
        assert len(visual(pixels, grid_thw=GRIDS, output_hidden_states=True).hidden_states) == 4


def test_another_model_is_refused(checkpoint):
    with pytest.raises(ValueError, match="Qwen3VLTextModel has no vision tower or audio encoder"):
        accelerate(stock_model(checkpoint).model.language_model)
