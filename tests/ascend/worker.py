"""Start as a vllm-ascend worker does, as far as building the model, with CPU tensors in place of the card's."""

import os
import sys
import tempfile
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points, version
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch

from tests.ascend.stand_in import StandInNpu
from tests.support.observers import Observer
from vllm_ascend_vit.devices import DEVICES

FUSED_MROPE = "triton.linearnorm.split_qkv_rmsnorm_mrope"


def _replace_the_card():
    import triton

    # vLLM accepts a Triton that has found no device only if it is told that none is visible.
    os.environ.update(
        CUDA_VISIBLE_DEVICES="", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo"
    )
    DEVICES["cpu"] = StandInNpu()
    torch.npu.current_device = lambda: 0
    cores = SimpleNamespace(get_device_properties=lambda _: {"num_aicore": 2, "num_vectorcore": 4})
    triton.runtime.driver.set_active(SimpleNamespace(utils=cores, get_benchmarker=lambda: None))

    # vllm-ascend 0.35 imports, but does not declare, the kernels of Qwen3.5's gated delta net, which is never run here.
    for name in ("fla_npu", "fla_npu.ops", "fla_npu.ops.ascendc"):
        sys.modules[name] = module = ModuleType(name)
        module.__getattr__ = _absent_kernel


def _absent_kernel(name):
    if name.startswith("__"):
        raise AttributeError(name)


def _complete_interpreter():
    """triton-ascend 3.2.0 compiles, but can't interpret, three operations that vllm-ascend's mrope uses."""
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    def like(x, data):
        return tl.tensor(TensorHandle(data, x.dtype), tl.block_type(x.dtype, list(data.shape)))

    def window(offsets, sizes, strides):
        return tuple(slice(int(start), int(start) + int(size)) for start, size in zip(offsets, sizes, strict=True))

    def insert_slice(x, part, **place):
        data = x.handle.data.copy()
        data[window(**place)] = part.handle.data
        return like(x, data)

    kernel = import_module(f"vllm_ascend.ops.{FUSED_MROPE}")
    kernel.insert_slice = insert_slice
    kernel.extract_slice = lambda x, **place: like(x, x.handle.data[window(**place)])
    tl.semantic.invert = lambda x, builder: like(x, ~x.handle.data)


def _load_plugins(ours_first):
    import vllm.plugins
    from vllm.platforms import current_platform

    assert type(current_platform).__module__ == "vllm_ascend.platform"
    type(current_platform).is_pin_memory_available = classmethod(lambda _: False)
    type(current_platform).current_device = classmethod(lambda _: "cpu")
    if vllm.__version__.startswith("0.23."):  # whose audio encoder pins memory without asking the platform
        import_module("vllm.utils.torch_utils").async_tensor_h2d.__defaults__ = (False,)
    vllm.plugins.plugins_loaded = True  # vLLM would load them in whatever order it finds them
    entries = entry_points(group="vllm.general_plugins")
    assert "vllm_ascend_vit" in entries.names
    for entry in sorted(entries, key=lambda entry: (entry.name == "vllm_ascend_vit") != ours_first):
        entry.load()()


@cache
def _run_on_cpu_tensors():
    """vllm-ascend registers its Python ops for NPU tensors only."""
    library = torch.library.Library("vllm", "IMPL")
    ops = {"unquantized_gemm": "linear", "triton_split_qkv_rmsnorm_mrope": FUSED_MROPE}
    for name, module in ops.items():
        library.impl(name, getattr(import_module(f"vllm_ascend.ops.{module}"), name), "CPU")
    if hasattr(torch.ops.vllm, "maybe_chunk_residual"):  # in 0.23. It cuts the residual only on several ranks.
        library.impl("maybe_chunk_residual", lambda x, residual: residual, "CPU")
    import_module("vllm_ascend.utils")._CUSTOM_OP_ENABLED = False  # torch_npu's ops then stand in for its C++ ones
    return library


@cache
def start_process(ours_first):
    """This changes the process for good."""
    _replace_the_card()
    _load_plugins(ours_first)

    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda function: function()  # a subprocess would lack the replacements above


@torch.no_grad()
def run_peer(visual, pixels, grids):
    """The embeddings and ops of the tower that `bench` times as vLLM's. Call it before `build_model` helps it."""
    from vllm.distributed import destroy_distributed_environment, destroy_model_parallel

    from vllm_ascend_vit.hosts.vllm.stock_tower import StockTower

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    peer = StockTower(visual, "weights")
    _run_on_cpu_tensors()
    with Observer() as observer:
        embeddings = peer(pixels, grids)
    destroy_model_parallel()
    destroy_distributed_environment()
    return embeddings, set(observer.ops)


def build_model(checkpoint, ours_first):
    """The model in fp16, with random weights."""
    start_process(ours_first)

    from vllm.config import set_current_vllm_config
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    config = EngineArgs(model=str(checkpoint), dtype="float16", enforce_eager=True).create_engine_config()
    with set_current_vllm_config(config):
        DEVICES["cpu"].install_vllm_ops(config)
    _run_on_cpu_tensors()
    if version("triton-ascend") == "3.2.0":
        _complete_interpreter()

    with tempfile.TemporaryDirectory() as folder, set_current_vllm_config(config):
        init_distributed_environment(1, 0, Path(folder, "store").as_uri(), 0, "gloo")
        ensure_model_parallel_initialized(1, 1, backend="gloo")
        with set_default_torch_dtype(torch.float16):
            model = initialize_model(config)
    torch.manual_seed(0)
    for name, parameter in model.requires_grad_(False).named_parameters():
        mean = float("norm" in name and name.endswith("weight"))
        parameter.normal_(mean, parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.2)
    return model
