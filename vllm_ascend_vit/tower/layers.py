"""Gives the hosts' layers one interface, with the kernels that were chosen."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vllm_ascend_vit.planning.shape import AudioShape, VisionShape
from vllm_ascend_vit.tower.forward import Setup
from vllm_ascend_vit.tower.parts import Embed, Layer, Norm
from vllm_ascend_vit.tower.pixels import embed_pixels
from vllm_ascend_vit.tower.spectrogram import embed_spectrogram


class Layers(NamedTuple):
    setup: Setup

    def pixels(self, visual: Any, position_table: Tensor | None, shape: VisionShape) -> Embed:
        return embed_pixels(visual, position_table, shape, self.setup)

    def spectrogram(self, encoder: Any, shape: AudioShape) -> Embed:
        return embed_spectrogram(encoder, shape, self.setup)

    def linear(self, layer: nn.Module) -> Layer:
        def call(x: Tensor) -> Tensor:
            result = layer(x)
            return result[0] if isinstance(result, tuple) else result  # vLLM's layers also return a spare bias

        return call

    def side_by_side(self, *layers: nn.Module) -> Layer:
        return lambda x: torch.cat([layer(x) for layer in layers], dim=1)

    def mlp(self, first: nn.Module, activation: Layer, second: nn.Module) -> Layer:
        up, down, kernels = self.linear(first), self.linear(second), self.setup.kernels
        if "gelu" in kernels and not isinstance(activation, nn.Identity):  # packing moves it into the matmul
            activation = kernels["gelu"].run
        return lambda x: down(activation(up(x)))

    def layer_norm(self, norm: nn.LayerNorm) -> Norm:
        kernel = self.setup.kernels["add_layer_norm"].run
        return Norm(norm, lambda residual, delta: kernel(residual, delta, norm.weight, norm.bias, norm.eps))

    def rms_norm(self, norm: Any) -> Norm:
        kernel = self.setup.kernels["add_rms_norm"].run
        bias = getattr(norm, "bias", None)  # vllm-ascend's has one where quantisation has shifted the activations

        def of_sum(residual: Tensor, delta: Tensor) -> tuple[Tensor, Tensor]:
            normed, total = kernel(residual, delta, norm.weight, norm.variance_epsilon)
            return normed if bias is None else normed.add_(bias), total

        return Norm(norm, of_sum)
