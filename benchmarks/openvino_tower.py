"""The tower converted to OpenVINO, in bf16 and in its best case: static shapes, and positions made beforehand."""

from collections.abc import Sequence
from functools import lru_cache
from math import isqrt
from typing import Any

import openvino
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.qwen3_vl.modeling_qwen3_vl import rotate_half

from vllm_ascend_vit.models import shape_from_config
from vllm_ascend_vit.planning.plan import Grid, Span
from vllm_ascend_vit.tools.measuring.contenders import Encode
from vllm_ascend_vit.tools.ranks import Rank
from vllm_ascend_vit.tower.geometry import geometry_of


class EqualFrames(nn.Module):
    """transformers' layers on [frames, patches, ...], in a form that traces with no mask and no loop over frames."""

    def __init__(self, visual: Any) -> None:
        super().__init__()
        self.visual = visual

    def forward(self, pixels: Tensor, positions: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        visual, convolution = self.visual, self.visual.patch_embed.proj
        x = F.linear(pixels, convolution.weight.flatten(1), convolution.bias) + positions
        deepstack = []
        for index, block in enumerate(visual.blocks):
            heads = (block.attn.num_heads, block.attn.head_dim)
            q, k, v = (part.unflatten(2, heads).transpose(1, 2) for part in block.attn.qkv(block.norm1(x)).chunk(3, 2))
            q, k = (part * cos + rotate_half(part) * sin for part in (q, k))
            x = x + block.attn.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
            x = x + block.mlp(block.norm2(x))
            if index in visual.deepstack_visual_indexes:
                deepstack.append(visual.deepstack_merger_list[len(deepstack)](x))
        return torch.cat([visual.merger(x), *deepstack], dim=1)


def openvino_tower(rank: Rank, visual: Any) -> Encode:
    shape, table = shape_from_config(visual.float().config), visual.pos_embed.weight

    def tables(height: int, width: int) -> list[Tensor]:
        (frame,) = shape.frames([(1, height, width)])
        geometry = geometry_of([Span(frame, 0, frame.patches)], shape, isqrt(len(table)), rank.device)
        positions = geometry.add_positions(torch.zeros(frame.patches, shape.width), table)
        return [positions[None], *(half.repeat(1, 1, 1, 2) for half in geometry.cos_sin.chunk(2, dim=1))]

    model = openvino.convert_model(
        EqualFrames(visual), example_input=[torch.zeros(2, 24, shape.patch_values), *tables(4, 6)]
    )

    @lru_cache(maxsize=1)
    def compiled(frames: int, height: int, width: int) -> tuple[Any, list[Any]]:
        constants = [each.numpy() for each in tables(height, width)]
        sizes = [(frames, height * width, shape.patch_values), *(each.shape for each in constants)]
        model.reshape({index: list(size) for index, size in enumerate(sizes)})
        options = {"INFERENCE_PRECISION_HINT": "bf16", "PERFORMANCE_HINT": "LATENCY"}
        return openvino.compile_model(model, "CPU", options), constants

    def encode(pixel_values: Tensor, grids: Sequence[Grid]) -> Tensor:
        ((height, width),) = {(height, width) for _, height, width in grids}
        frames = sum(grid[0] for grid in grids)
        infer, constants = compiled(frames, height, width)
        pixels = pixel_values.float().view(frames, height * width, -1).numpy()
        return torch.from_numpy(infer([pixels, *constants], share_inputs=True, share_outputs=True)[0])

    return encode
