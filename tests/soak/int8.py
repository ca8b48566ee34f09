"""A quantisation method for vLLM that needs no C++: int8 weights and activations, each with a scale a row."""

import torch
from torch.nn import functional as F
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

NAME = "test_int8"


def _quantise(x):
    scale = x.abs().amax(-1, keepdim=True).clamp_min(1e-12) / 127
    return (x / scale).round().to(torch.int8), scale


class Int8Method(UnquantizedLinearMethod):
    def process_weights_after_loading(self, layer):
        layer.integers, layer.scale = _quantise(layer.weight.data)
        layer.weight.data = torch.empty(0)  # as real methods do, so nothing may read it

    def apply(self, layer, x, bias=None):
        integers, scale = _quantise(x)
        result = F.linear(integers.double(), layer.integers.double()) * scale * layer.scale.T
        return (result if bias is None else result + bias).to(x.dtype)


@register_quantization_config(NAME)
class Int8Config(QuantizationConfig):
    def get_name(self):
        return NAME

    def get_supported_act_dtypes(self):
        return [torch.float32]

    @classmethod
    def get_min_capability(cls):
        return 0

    @staticmethod
    def get_config_filenames():
        return []

    @classmethod
    def from_config(cls, config):
        return cls()

    def get_quant_method(self, layer, prefix):
        return Int8Method() if isinstance(layer, LinearBase) else None
