"""What we need of vLLM beyond its stable interface, and how its releases differ in it.

Nothing is decided by a version number. A name is looked up when it is used, as `probes.NAME`, and one that is missing
costs only the part that needs it. The layers inside a model are not listed here: the start-up comparison tries those.
"""

import re
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from vllm_ascend_vit.models import kind_of_config
from vllm_ascend_vit.models.family import SECTIONS

TESTED_RELEASES = ((0, 23), (0, 36))

_TOWER_NEEDS = {
    "StageMissingLayer": "vllm.model_executor.models.utils",
    "MultiModalBudget": "vllm.multimodal.encoder_budget",
    "MULTIMODAL_REGISTRY": "vllm.multimodal",
    "get_offloader": "vllm.model_executor.offloader",
}
_HOMES = _TOWER_NEEDS | {
    "GemmaRMSNorm": "vllm.model_executor.layers.layernorm",
    "MRotaryEmbedding": "vllm.model_executor.layers.rotary_embedding",
    "RotaryEmbedding": "vllm.model_executor.layers.rotary_embedding",
    "RENDERER_REGISTRY": "vllm.renderers.registry",
    "VIDEO_LOADER_REGISTRY": "vllm.multimodal.video",
    "get_model_architecture": "vllm.model_executor.model_loader",
    "set_default_torch_num_threads": "vllm.utils.torch_utils",
}

# Qwen3-Omni's module builds its towers' layers from these, and never asks for `data` mode.
OMNI_MODULE = "vllm.model_executor.models.qwen3_omni_moe_thinker"
OMNI_SPLIT_LAYERS = ("ColumnParallelLinear", "QKVParallelLinear", "RowParallelLinear")
OMNI_RANK_COUNT = "get_tensor_model_parallel_world_size"
# A worker asks each attention layer one of these after the weights have loaded, outside sleep mode's memory pool, and
# before it profiles memory, compiles or captures.
KV_CACHE_QUERIES = ("get_kv_cache_config", "get_kv_cache_spec")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def require_tower_names() -> None:
    """Before the model is built, while the tower can still be left exactly as the user asked for it."""
    for name in _TOWER_NEEDS:
        __getattr__(name)


def untested(version: str) -> str | None:
    """What to tell the user of a release that we have not served."""
    first, last = TESTED_RELEASES
    if first <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= last:
        return None
    tested = " to ".join("{}.{}".format(*release) for release in TESTED_RELEASES)
    return f"vLLM {version} is untested ({tested} are tested); each part is compared with vLLM's own before it is used"


def tower_configs(vllm_config: Any) -> dict[str, Any]:
    """By the model's attribute, for each tower that we know. Older releases nest them in a `thinker_config`."""
    config = vllm_config.model_config.hf_config
    found = {which: getattr(getattr(config, "thinker_config", config), name, None) for which, name in SECTIONS.items()}
    return {which: section for which, section in found.items() if kind_of_config(section)}


def sends_raw_bytes(vllm_config: Any) -> bool:
    """Whether pixels reach the tower as uint8, to be normalised there."""
    return bool(getattr(vllm_config.model_config.multimodal_config, "mm_device_do_normalize", False))


def opencv_loader() -> Any:
    moved = find_spec("vllm.multimodal.video_decoders") is not None
    return import_module(f"vllm.multimodal.{'video_decoders.opencv' if moved else 'video'}").OpenCVVideoBackendMixin


def offloads_around_forward() -> bool:
    offloader = __getattr__("get_offloader")()
    return getattr(offloader, "supports_tower_offload", False) and not offloader.uva_offloading


def runner_v2_takes_processors() -> bool:
    return find_spec("vllm.v1.worker.gpu.sample.logits_processor") is not None


def key_compiled_graphs_on(name: str, value: Any) -> None:
    """vLLM's compile cache is keyed on the variables that it knows. Without ours it would reuse a stale graph."""
    import_module("vllm.envs").environment_variables[name] = lambda: value
