"""When vLLM must keep its own tower. This is settled before the model is built, since ours needs whole weights."""

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.models.utils import maybe_prefix
from vllm.model_executor.offloader import get_offloader

from vllm_ascend_vit.devices import DEVICES
from vllm_ascend_vit.hosts.vllm.tower import thinker_config
from vllm_ascend_vit.planning.models import shape_from_config
from vllm_ascend_vit.planning.shape import TowerShape

PER_RANK_FORMATS = ("sharded_state", "runai_streamer_sharded", "tensorizer")


def device_obstacle(device: torch.device) -> str | None:
    return None if device.type in DEVICES else f"{device.type} devices are not supported"


def tower_obstacle(vllm_config: VllmConfig, prefix: str) -> str | None:
    """The reason, or None."""
    multimodal, load_format = vllm_config.model_config.multimodal_config, vllm_config.load_config.load_format
    if vllm_config.lora_config and vllm_config.lora_config.enable_tower_connector_lora:
        return "tower LoRA maps adapters over the whole batch"
    if vllm_config.compilation_config.cudagraph_mm_encoder:
        return "encoder graphs give the ranks different images"
    if vllm_config.compilation_config.compile_mm_encoder:
        return "compile_mm_encoder asks for vLLM's compiled blocks"
    if multimodal.mm_encoder_attn_dtype:
        return "mm_encoder_attn_dtype asks for vLLM's quantised attention"
    if _offloads_around_forward():
        return "CPU offload without UVA fetches the weights in vLLM's forward pass"
    if vllm_config.parallel_config.tensor_parallel_size > 1:
        # The loader would put each slice into a corner of the whole weight, with no more than a warning.
        if load_format in PER_RANK_FORMATS and multimodal.mm_encoder_tp_mode != "data":
            return f"a {load_format} checkpoint holds a slice of the tower for each rank"
        if layer := _row_layer_quantised_by_vllm_ascend(vllm_config, prefix):
            return f"vllm-ascend quantises {layer}, and takes it to be split over the ranks"
    return device_obstacle(torch.get_default_device())


def _offloads_around_forward() -> bool:
    offloader = get_offloader()
    return getattr(offloader, "supports_tower_offload", False) and not offloader.uva_offloading  # 0.23 never does


def _row_layer_quantised_by_vllm_ascend(vllm_config: VllmConfig, prefix: str) -> str | None:
    """Its methods ask the TP group, not the layer, for the rank: W8A8 would lose its bias on all ranks but one."""
    quant_config, vision = vllm_config.quant_config, getattr(thinker_config(vllm_config), "vision_config", None)
    if vision is None or not type(quant_config).__module__.startswith("vllm_ascend."):
        return None  # vLLM never quantises an audio encoder
    probe = ReplicatedLinear(1, 1)
    for name in _row_layers(shape_from_config(vision), omni=hasattr(thinker_config(vllm_config), "audio_config")):
        layer = maybe_prefix(prefix, f"visual.{name}")
        if type(quant_config.get_quant_method(probe, layer)).__name__ == "AscendLinearMethod":
            return layer
    return None


def _row_layers(shape: TowerShape, omni: bool) -> list[str]:
    in_blocks = ("attn.proj", "mlp.down_proj" if shape.gated_mlp else "mlp.linear_fc2")
    deepstack = "merger_list" if omni else "deepstack_merger_list"
    mergers = [*(f"{deepstack}.{level}" for level in range(len(shape.deepstack))), "merger"]
    in_mergers = "mlp.2" if omni or shape.gated_mlp else "linear_fc2"
    names = [f"blocks.{index}.{name}" for index in range(shape.depth) for name in in_blocks]
    return names + [f"{merger}.{in_mergers}" for merger in mergers]
