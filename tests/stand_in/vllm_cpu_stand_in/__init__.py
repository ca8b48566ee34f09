"""Runs vLLM's official wheel, which is built for CUDA, on a CPU. For tests and demos only.

The wheel holds all of vLLM's Python for CPUs but none of its C++ kernels for them. This plugin selects that Python
and supplies the few kernels that the Qwen models need in plain PyTorch. It supports vLLM 0.23 to 0.36.
"""


def register():
    return "vllm_cpu_stand_in.platform.StandInPlatform"
