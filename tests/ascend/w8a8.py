"""ModelSlim's W8A8 without a card: its checkpoints, and CPU functions behind the schemas of torch_npu's int8 ops.

Like those in stand_in.py, the functions follow torch_npu's documentation and refuse what it does not allow.
"""

import json
import shutil
from functools import cache

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from tests.support import family_towers
from tests.support.family_towers import Tower, tower_inputs

STATIC, DYNAMIC = "W8A8", "W8A8_DYNAMIC"
# An image and a video. On four ranks each rank has patches, and so each must add the bias.
GRIDS = [[1, 10, 12], [2, 2, 4]]
FRACTAL_NZ = 29
HALVES = (torch.float16, torch.bfloat16)


def _int8(x):
    return x.round().clamp(-128, 127).to(torch.int8)


def _is(code, dtype):
    """The schemas take a dtype as its number."""
    return code == {torch.int8: 1, torch.float16: 5, torch.qint8: 12, torch.bfloat16: 15}[dtype]


def npu_quantize(x, scales, zero_points, dtype, axis=1, div_mode=True):
    assert not div_mode and axis == -1 and _is(dtype, torch.qint8) and x.is_floating_point()
    assert scales.shape == zero_points.shape == x.shape[-1:] and scales.dtype == zero_points.dtype
    return _int8(x.double() * scales + zero_points)


def npu_dynamic_quant(x, *, dst_type=None):
    assert x.ndim > 1 and x.dtype in HALVES and (dst_type is None or _is(dst_type, torch.int8))
    scale = x.float().abs().amax(-1) / 127
    return _int8(x.double() / scale[..., None]), scale


def npu_quant_matmul(x1, x2, scale, *, pertoken_scale=None, bias=None, output_dtype=None):
    assert x1.dtype == x2.dtype == torch.int8 and 2 <= x1.ndim <= 6 and x1.numel() and max(x2.shape) <= 65535
    assert scale.shape == x2.shape[1:] and (bias is None or bias.shape == scale.shape)
    [dtype] = [half for half in HALVES if _is(output_dtype, half)]
    if scale.dtype == torch.int64:  # a float32 in its low bits
        assert dtype == torch.float16 and pertoken_scale is None
        scale = scale.int().view(torch.float32)
    assert scale.dtype == torch.float32 or scale.dtype == dtype == torch.bfloat16

    result = x1.double() @ x2.double()
    if bias is not None and bias.dtype == torch.int32:
        result += bias
    result *= scale
    if pertoken_scale is not None:
        assert pertoken_scale.dtype == torch.float32 and pertoken_scale.shape == x1.shape[-2:-1]
        result *= pertoken_scale[:, None]
    if bias is not None and bias.dtype != torch.int32:
        assert bias.dtype in (dtype, torch.float32)
        result += bias
    return result.to(dtype)


def npu_format_cast(x, acl_format):
    """The layout is the card's secret: the shape and the values stay."""
    assert acl_format == FRACTAL_NZ and x.ndim >= 2
    return x.clone()


@cache
def register_ops():
    library = torch.library.Library("npu", "IMPL")
    for function in (npu_quantize, npu_dynamic_quant, npu_quant_matmul, npu_format_cast):
        library.impl(function.__name__, function, "CPU")
    return library


def inputs_of(family):
    return tower_inputs(Tower(family, "visual", 0, 0), GRIDS)


@torch.no_grad()
def calibrate(checkpoint, family):
    """transformers' embeddings in fp32, and the input of each linear layer by its name in the checkpoint."""
    model = family_towers.load_model(checkpoint, family)
    [visual] = [module for path, module in model.named_modules() if path.endswith("visual")]
    with safe_open(checkpoint / "model.safetensors", "pt") as weights:
        [prefix] = {name.partition("visual.")[0] for name in weights.keys() if "visual." in name}  # noqa: SIM118
    seen = {}
    for name, layer in visual.named_modules(prefix=f"{prefix}visual"):
        if isinstance(layer, nn.Linear):
            layer.register_forward_pre_hook(lambda _, inputs, name=name: seen.update({name: inputs[0]}))
    output = visual(*inputs_of(family))
    return torch.cat([output.pooler_output, *(output.get("deepstack_features") or ())], dim=1), seen


def _quantised_layer(weight, bias, inputs, scheme, dtype):
    """Weights have a scale for each output. Static activations have one scale and offset, from `inputs`."""
    weight_scale = (weight.float().abs().amax(1, keepdim=True) / 127).to(dtype)
    integers = _int8(weight.float() / weight_scale)
    tensors = {"weight": integers, "weight_scale": weight_scale, "weight_offset": torch.zeros_like(weight_scale)}
    if scheme == STATIC:
        low, high = inputs.aminmax()
        input_scale = ((high - low) / 255).to(dtype).reshape(1)
        input_offset = _int8(-128 - low / input_scale.float())
        deq_scale = input_scale.float() * weight_scale.float().flatten()
        # The layer's own bias is folded in, with what undoes the offset.
        quant_bias = (bias / deq_scale).round().int() - integers.sum(1, dtype=torch.int32) * input_offset.int()
        if dtype == torch.float16:
            deq_scale = deq_scale.view(torch.int32).long()
        tensors |= {
            "input_scale": input_scale,
            "input_offset": input_offset,
            "deq_scale": deq_scale,
            "quant_bias": quant_bias,
        }
    return tensors


def quantised_checkpoint(source, folder, inputs, scheme, dtype):
    """A copy of `source` in which the layers named in `inputs` are quantised, calibrated on those tensors."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    weights = load_file(folder / "model.safetensors")
    description = dict.fromkeys(weights, "FLOAT")
    for layer, seen in inputs.items():
        tensors = _quantised_layer(weights[f"{layer}.weight"], weights[f"{layer}.bias"], seen, scheme, dtype)
        weights |= {f"{layer}.{name}": tensor for name, tensor in tensors.items()}
        description |= {f"{layer}.{name}": scheme for name in tensors}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "quant_model_description.json").write_text(json.dumps(description))
    return folder
