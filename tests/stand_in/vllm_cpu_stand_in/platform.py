"""vLLM's own CPU platform, steered away from everything that needs its C++ or Triton."""

import os
from importlib import import_module
from importlib.metadata import version
from inspect import signature

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

# From 0.34, vLLM has a model runner for CPUs that lack Triton. Earlier releases need none.
HAS_STANDALONE_RUNNER = hasattr(CpuPlatform, "uses_standalone_cpu_model_runner")
START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"
# Asking whether there is a GPU counts as starting CUDA, after which 0.36 spawns its workers to import it all again.
torch.cuda._is_in_bad_fork = lambda: False


class StandInPlatform(CpuPlatform):
    # For vLLM's small helpers only, which would otherwise call the C++ compiler even in an eager server.
    simple_compile_backend = "eager"

    @classmethod
    def get_cpu_architecture(cls):
        # 0.36 demands triton-cpu on x86, and gives any other architecture the standalone runner.
        return CpuArchEnum.OTHER if HAS_STANDALONE_RUNNER else super().get_cpu_architecture()

    @classmethod
    def get_device_communicator_cls(cls):
        return "vllm_cpu_stand_in.communicator.StandInCommunicator"

    @classmethod
    def import_kernels(cls):
        """The wheel's libraries are for CUDA."""

    @classmethod
    def register_triton_kernel_overrides(cls):
        if version("vllm").startswith("0.32."):  # whose function for a CPU takes other arguments than it is passed
            import_module("vllm.utils.cpu_triton_utils")._compute_slot_mapping_kernel_impl = _fill_slots
        super().register_triton_kernel_overrides()

    @classmethod
    def check_and_update_config(cls, vllm_config):
        parallel = vllm_config.parallel_config
        executor, start_method = parallel.distributed_executor_backend, os.environ.get(START_METHOD, "spawn")
        if vllm_config.model_config and not vllm_config.model_config.architectures:
            return  # the language model's copy of a config that has been through here. 0.28 and 0.29 raise on it
        super().check_and_update_config(vllm_config)
        # The base class forces spawned workers, even for one rank, to pin their threads. That doubles the start-up.
        if os.environ.get("VLLM_CPU_OMP_THREADS_BIND") == "nobind":
            parallel.distributed_executor_backend, os.environ[START_METHOD] = executor, start_method
        parallel.worker_cls = "vllm_cpu_stand_in.worker.StandInWorker"
        upload = import_module("vllm.utils.torch_utils").async_tensor_h2d
        if "pin_memory" in signature(upload).parameters:
            # 0.23's worker swaps this for a function that pins no memory: too late for a model imported before a fork.
            upload.__defaults__ = (False,)

        # With its custom ops off, vLLM runs each layer's plain PyTorch form.
        custom_ops = vllm_config.compilation_config.custom_ops
        custom_ops[:] = ["none", *(op for op in custom_ops if op not in ("all", "none"))]


def _fill_slots(tokens, most_tokens, starts, positions, table, table_stride, slots, block_size, *_):
    import_module("vllm_cpu_stand_in.batch").fill_slots(starts, positions, table, slots, block_size)
