"""vLLM's CPU worker, with our PyTorch kernels where it expects its C++ ones."""

from importlib import import_module
from importlib.util import find_spec

import torch
from vllm.v1.worker.cpu_worker import CPUWorker

from vllm_cpu_stand_in import attention, batch, experts, sampling  # noqa: F401 (experts registers its operators)
from vllm_cpu_stand_in.platform import HAS_STANDALONE_RUNNER

CPU_OPS = "vllm._cpu_ops" if HAS_STANDALONE_RUNNER else "vllm._custom_ops"
OLDER_EXPERTS = "vllm.model_executor.layers.fused_moe.cpu_fused_moe"


class StandInWorker(CPUWorker):
    def __init__(self, *args, **kwargs):
        torch.ops._C.init_cpu_memory_env = lambda numa_nodes: None
        torch.ops._C.silu_and_mul = None  # some releases look it up even with their custom ops off
        torch.ops._C.greedy_argmax = lambda logits: logits.argmax(dim=-1).view(-1)
        if HAS_STANDALONE_RUNNER:
            _replace_kernels(CPU_OPS, attention, batch, sampling)
        else:
            _replace_kernels(CPU_OPS, attention)
            torch.ops._C.compute_slot_mapping_kernel_impl = batch.fill_slots
        if find_spec(OLDER_EXPERTS):
            # For some shapes and CPUs it would pass over our experts for a fallback of its own, which crashes.
            import_module(OLDER_EXPERTS).CPUFusedMOE.check_grouped_gemm = lambda self, layer: (True, "vec")
        super().__init__(*args, **kwargs)
        if self.model_config.is_hybrid:
            _install_delta_net()

    @torch.no_grad()
    def determine_available_memory(self):
        # 0.23 warms up here with gradients on, which gloo's all_gather refuses.
        return super().determine_available_memory()


def _install_delta_net():
    """Only for the models that need it: these imports are slow."""
    delta_net = import_module("vllm_cpu_stand_in.delta_net")
    _replace_kernels("vllm.model_executor.layers.mamba.ops.cpu.gdn_attention", delta_net)
    import_module(CPU_OPS).causal_conv1d_weight_pack = lambda weight: weight


def _replace_kernels(target_name, *modules):
    target = import_module(target_name)
    for module in modules:
        for name in module.__all__:
            if not hasattr(target, name):
                raise AttributeError(f"{target_name} has no kernel named {name}: the stand-in does not know this vLLM")
            setattr(target, name, getattr(module, name))
