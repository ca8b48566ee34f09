"""When vLLM must keep its own tower. This is settled before the model is built, since ours needs whole weights."""

import torch
from vllm.config import VllmConfig

from vllm_ascend_vit.devices import DEVICES
from vllm_ascend_vit.hosts.vllm import probes
from vllm_ascend_vit.models import shape_from_config
from vllm_ascend_vit.tower.kernels import attention_obstacle

PER_RANK_FORMATS = ("sharded_state", "runai_streamer_sharded", "tensorizer")


def device_obstacle(device: torch.device) -> str | None:
    return None if device.type in DEVICES else f"{device.type} devices are not supported"


def tower_obstacle(vllm_config: VllmConfig) -> str | None:
    """The reason, or None."""
    probes.require_tower_names()
    if not (configs := probes.tower_configs(vllm_config)):
        return f"we know no tower of a {vllm_config.model_config.hf_config.model_type} model"
    device, shape = torch.get_default_device(), shape_from_config(next(iter(configs.values())))
    return (
        _feature_obstacle(vllm_config)
        or device_obstacle(device)
        or attention_obstacle(shape, vllm_config.model_config.dtype, device)
    )


def _feature_obstacle(vllm_config: VllmConfig) -> str | None:
    """An option that this release does not have is off."""
    multimodal, load_format = vllm_config.model_config.multimodal_config, vllm_config.load_config.load_format
    if getattr(vllm_config.lora_config, "enable_tower_connector_lora", False):
        return "tower LoRA maps adapters over the whole batch"
    if getattr(vllm_config.compilation_config, "cudagraph_mm_encoder", False):
        return "encoder graphs give the ranks different images"
    if getattr(vllm_config.compilation_config, "compile_mm_encoder", False):
        return "compile_mm_encoder asks for vLLM's compiled blocks"
    if getattr(multimodal, "mm_encoder_attn_dtype", None):
        return "mm_encoder_attn_dtype asks for vLLM's quantised attention"
    if probes.offloads_around_forward():
        return "CPU offload without UVA fetches the weights in vLLM's forward pass"
    # The loader would put each slice into a corner of the whole weight, with no more than a warning.
    is_split = multimodal.mm_encoder_tp_mode != "data" and vllm_config.parallel_config.tensor_parallel_size > 1
    if is_split and load_format in PER_RANK_FORMATS:
        return f"a {load_format} checkpoint holds a slice of the tower for each rank"
    return None
