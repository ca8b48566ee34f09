"""When every step must keep the stock path."""

from typing import Any

import vllm.envs
from transformers.models.llama import modeling_llama
from vllm.config import CompilationMode, VllmConfig
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.models.llama import LlamaDecoderLayer, LlamaModel
from vllm.model_executor.models.qwen3 import Qwen3DecoderLayer, Qwen3Model
from vllm.model_executor.models.qwen3_moe import Qwen3MoeDecoderLayer, Qwen3MoeModel

from vllm_ascend_vit.hosts.vllm.obstacles import device_obstacle
from vllm_ascend_vit.hosts.vllm.sequence_parallel.forward import Sums

DECODERS = (LlamaModel, Qwen3Model, Qwen3MoeModel, modeling_llama.LlamaModel)
_LAYERS = (LlamaDecoderLayer, Qwen3DecoderLayer, Qwen3MoeDecoderLayer, modeling_llama.LlamaDecoderLayer)
_SPECULATION_WITHOUT_A_MODEL = ("ngram", "ngram_gpu", "suffix")


def obstacle(decoder: Any, vllm_config: VllmConfig, threshold: int) -> str | None:
    """The reason, or None."""
    if decoder is None:
        return "this process runs no Llama or Qwen3 language model"
    return (
        _parallelism_obstacle(vllm_config)
        or _feature_obstacle(vllm_config, threshold)
        or _layer_obstacle(decoder, vllm_config)
        or device_obstacle(vllm_config.device_config.device)
    )


def _parallelism_obstacle(vllm_config: VllmConfig) -> str | None:
    parallel, passes = vllm_config.parallel_config, vllm_config.compilation_config.pass_config
    if parallel.tensor_parallel_size == 1:
        return "there is one tensor-parallel rank"
    if getattr(passes, "enable_sp", False):  # 0.36 has no such pass
        return "vLLM's own, enable_sp, is on"
    if parallel.pipeline_parallel_size > 1:
        return "pipeline stages hand on the whole residual"
    if parallel.prefill_context_parallel_size > 1 or parallel.decode_context_parallel_size > 1:
        return "context parallelism splits the tokens in its own way"
    if parallel.use_ubatching:
        return "micro-batches run the same layers from several threads"
    return None


def _feature_obstacle(vllm_config: VllmConfig, threshold: int) -> str | None:
    speculation, longest = vllm_config.speculative_config, vllm_config.scheduler_config.max_num_batched_tokens
    if speculation and speculation.method not in _SPECULATION_WITHOUT_A_MODEL:
        return f"a drafter ({speculation.method}) may read the whole residual between layers"
    if vllm.envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT forbids sums whose order depends on the step's length"
    if vllm_config.compilation_config.mode == CompilationMode.STOCK_TORCH_COMPILE:
        return "compilation mode 1 would trace the choice between the paths"
    # The longest step is traced, and a shard of one row would be taken for a constant.
    if longest < (needed := max(threshold, vllm_config.parallel_config.tensor_parallel_size + 1)):
        return f"it needs steps of {needed} tokens, but max_num_batched_tokens is {longest}"
    return None


def _layer_obstacle(decoder: Any, vllm_config: VllmConfig) -> str | None:
    known_passes = [layer.forward for layer in _LAYERS]
    for layer in decoder.layers:
        if type(layer).forward not in known_passes:
            return f"{type(layer).__name__} has a forward pass of its own"
        if "forward" in vars(layer):
            return "the layers' forward pass is wrapped, as it is to offload weights"
        if not isinstance(layer.input_layernorm, RMSNorm):
            return f"{type(layer.input_layernorm).__name__} does not add the residual as vLLM's RMSNorm does"
    sums, parallel = Sums(decoder), vllm_config.parallel_config
    for linear in sums.linears:
        if replacement := getattr(linear, "custom_op", None):
            return f"vllm-ascend sums {linear.prefix} in its own way ({type(replacement).__name__})"
        if not getattr(linear, "reduce_results", False) or linear.tp_size != parallel.tensor_parallel_size:
            return f"{linear.prefix} does not end in an all-reduce"
    if sums.expert_runners and parallel.use_sequence_parallel_moe:
        return "the host's own, around the experts, is on"
    if sums.expert_runners and (parallel.enable_expert_parallel or parallel.data_parallel_size > 1):
        return "under expert or data parallelism the experts exchange tokens in their own way"
    return None
