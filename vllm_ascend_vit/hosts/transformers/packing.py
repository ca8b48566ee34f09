"""Faster forms of the layers, for a tower whose weights nobody else reads or updates."""

from typing import Any

import torch
from torch import Tensor, nn

from vllm_ascend_vit.devices.base import Device
from vllm_ascend_vit.tower.qwen3_vl import TANH_GELU


def pack(visual: Any, device: Device) -> None:
    gelu = "tanh" if visual.config.hidden_act == TANH_GELU else None
    mlps = [(block.mlp, gelu) for block in visual.blocks]
    mlps += [(merger, "none") for merger in (visual.merger, *visual.deepstack_merger_list)]
    for mlp, form in mlps:
        if _replace(mlp, "linear_fc1", form, device) and form:
            mlp.act_fn = nn.Identity()
        _replace(mlp, "linear_fc2", None, device)
    for block in visual.blocks:
        _replace(block.attn, "qkv", None, device)
        _replace(block.attn, "proj", None, device)
    # Summing 16-bit weights would round them, and an accelerator would have to wait for the comparison.
    if device.synchronous and visual.pos_embed.weight.dtype == torch.float32:
        visual.patch_embed = StillImageEmbed(visual.patch_embed.proj)


def _replace(owner: nn.Module, name: str, gelu: str | None, device: Device) -> bool:
    packed = device.pack_linear(getattr(owner, name), gelu)
    if packed is not None:
        setattr(owner, name, packed)
    return packed is not None


class StillImageEmbed(nn.Module):
    """A still image repeats its pixels along time, so its patches need only the kernel summed over time."""

    def __init__(self, convolution: nn.Conv3d) -> None:
        super().__init__()
        self.weight, self.bias = convolution.weight, convolution.bias  # [width, channels, time, y, x]
        self.summed_weight = nn.Buffer(convolution.weight.sum(2).flatten(1), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        first, *later = pixels.unflatten(1, self.weight.shape[1:]).unbind(2)
        if all(torch.equal(first, frame) for frame in later):
            return nn.functional.linear(first.flatten(1), self.summed_weight, self.bias)
        return nn.functional.linear(pixels, self.weight.flatten(1), self.bias)
