"""For a fork server to import. vLLM and vllm-ascend take many seconds to load, and its children then have both."""

from importlib import import_module

from tests.ascend.worker import start_process

start_process(ours_first=True)
import_module("vllm_ascend.utils").adapt_patch(is_global_patch=True)
import_module("vllm_ascend.utils").adapt_patch()
# It would refuse `small_checkpoint`, which has no experts.
import_module("vllm.model_executor.models.qwen3_vl_moe").Qwen3VLMoeMixtureOfExperts.set_moe_parameters = lambda _: None
for name in ("qwen3_vl", "qwen3_5", "qwen2_5_vl", "qwen3_omni_moe_thinker"):
    import_module(f"vllm.model_executor.models.{name}")
for name in ("vllm.engine.arg_utils", "vllm_ascend.quantization.method_adapters", "vllm_ascend_vit.hosts.vllm.model"):
    import_module(name)
