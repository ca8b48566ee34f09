"""Wrappers that give the hosts' layers one interface."""

from typing import Any

from torch import Tensor, nn

from vllm_ascend_vit.tower.forward import Setup
from vllm_ascend_vit.tower.parts import Layer, Norm


def linear(layer: nn.Module) -> Layer:
    def call(x: Tensor) -> Tensor:
        result = layer(x)
        return result[0] if isinstance(result, tuple) else result  # vLLM's layers also return a spare bias

    return call


def mlp(first: nn.Module, activation: Layer, second: nn.Module, setup: Setup) -> Layer:
    up, down = linear(first), linear(second)
    if "gelu" in setup.kernels and not isinstance(activation, nn.Identity):  # packing moves it into the matmul
        activation = setup.kernels["gelu"].run
    return lambda x: down(activation(up(x)))


def layer_norm(norm: nn.LayerNorm, setup: Setup) -> Norm:
    kernel = setup.kernels["add_layer_norm"].run
    return Norm(norm, lambda residual, delta: kernel(residual, delta, norm.weight, norm.bias, norm.eps))


def rms_norm(norm: Any, setup: Setup) -> Norm:
    kernel = setup.kernels["add_rms_norm"].run
    bias = getattr(norm, "bias", None)  # vllm-ascend's has one where quantisation has shifted the activations

    def of_sum(residual: Tensor, delta: Tensor) -> tuple[Tensor, Tensor]:
        normed, total = kernel(residual, delta, norm.weight, norm.variance_epsilon)
        return normed if bias is None else normed.add_(bias), total

    return Norm(norm, of_sum)
