"""Sequence parallelism in the language model: in a long step, each rank adds and normalises only its own tokens."""

from torch import nn
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group

from vllm_ascend_vit.hosts.vllm.sequence_parallel.obstacles import DECODERS, obstacle
from vllm_ascend_vit.hosts.vllm.sequence_parallel.steps import largest_captured_step, route_steps


def shard_long_steps(model: nn.Module, vllm_config: VllmConfig, min_tokens: int) -> tuple[bool, str]:
    """Change this instance if we can. Returns whether we did, and what the start-up line says of it."""
    group, captured = get_tp_group(), largest_captured_step(vllm_config)
    threshold = max(min_tokens, captured + 1)
    decoder = next((module for module in model.modules() if isinstance(module, DECODERS)), None)
    if reason := obstacle(decoder, vllm_config, threshold):
        return False, f"no sequence parallelism: {reason}"
    route_steps(decoder, vllm_config, threshold)
    why = ", since shorter ones replay captured graphs" if threshold > min_tokens else ""
    return True, f"sequence-parallel on {group.world_size} ranks in steps of {threshold} tokens or more{why}"
