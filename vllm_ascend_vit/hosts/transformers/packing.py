"""Faster forms of the layers, for a tower whose weights nobody else reads or updates."""

from typing import Any

import torch
from torch import Tensor, nn

from vllm_ascend_vit.devices.base import Device


def pack(visual: Any, activated_linear: str, device: Device, dtype: torch.dtype) -> None:
    for block in visual.blocks:
        _fuse(block.mlp, activated_linear, "act_fn", visual.config.hidden_act, device)
    for merger in (visual.merger, *getattr(visual, "deepstack_merger_list", ())):
        if hasattr(merger, "mlp"):
            _fuse(merger.mlp, "0", "1", "gelu", device)
        else:
            _fuse(merger, "linear_fc1", "act_fn", "gelu", device)
    for name, layer in list(visual.named_modules()):
        if isinstance(layer, nn.Linear):
            visual.set_submodule(name, device.pack_linear(layer, None) or layer)
    # Summing 16-bit weights would round them, and an accelerator would have to wait for the comparison.
    if device.synchronous and dtype == torch.float32:
        visual.patch_embed = StillImageEmbed(visual.patch_embed.proj)


def _fuse(owner: nn.Module, linear: str, activation: str, function: str, device: Device) -> None:
    """Move an activation into the matmul before it, where the device can."""
    if packed := device.pack_linear(getattr(owner, linear), function):
        setattr(owner, linear, packed)
        setattr(owner, activation, nn.Identity())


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
