"""Start as a vllm-ascend worker does, as far as loading the model, with CPU tensors in place of the card's."""

import os
import sys
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points, version
from multiprocessing.util import Finalize
from types import ModuleType, SimpleNamespace

import torch
import torch.distributed as dist

from tests.ascend import w8a8
from tests.ascend.stand_in import StandInNpu
from tests.support.checkpoints import TEXT, random_checkpoint
from tests.support.families import family_checkpoint
from tests.support.observers import Observer
from vllm_ascend_vit.devices import DEVICES

CARDS = 16
FUSED_MROPE = "triton.linearnorm.split_qkv_rmsnorm_mrope"
# Pinning skips the races, and these need no Triton, whose interpreter is slow.
VENDOR_KERNELS = (
    "attention=npu_fused_infer_attention_score,rotary_pack=npu_rotary_mul,add_layer_norm=npu_add_layer_norm,"
    "add_rms_norm=npu_add_rms_norm,gelu=npu_gelu"
)


def small_checkpoint(folder, family):
    """An MoE model gets dense MLPs: vllm-ascend's experts need the card."""
    moe = family.endswith("moe")
    text = {"mlp_only_layers": list(range(TEXT["num_hidden_layers"]))} if moe else None
    if family.startswith("qwen3_vl"):
        return random_checkpoint(folder, moe=moe, text=text)
    return family_checkpoint(folder, family, text=text)


def _replace_the_card():
    import triton

    # vLLM accepts a Triton that has found no device only if it is told that none is visible.
    os.environ.update(
        CUDA_VISIBLE_DEVICES="", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo"
    )
    DEVICES["cpu"] = StandInNpu()
    w8a8.register_ops()
    torch.npu.current_device = lambda: 0
    torch.npu.device_count = lambda: CARDS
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
    import_module("vllm.utils.platform_utils").is_pin_memory_available.cache_clear()
    for module in [module for name, module in sys.modules.items() if name.startswith("vllm.")]:
        if "PIN_MEMORY" in vars(module):  # it asked the platform as vLLM was imported
            module.PIN_MEMORY = False
    if vllm.__version__.startswith("0.23."):  # whose audio encoder pins memory without asking the platform
        import_module("vllm.utils.torch_utils").async_tensor_h2d.__defaults__ = (False,)
    vllm.plugins.plugins_loaded = True  # vLLM would load them in whatever order it finds them
    entries = entry_points(group="vllm.general_plugins")
    assert "vllm_ascend_vit" in entries.names
    for entry in sorted(entries, key=lambda entry: (entry.name == "vllm_ascend_vit") != ours_first):
        entry.load()()


def _add_rms_norm_bias(x, residual, weight, bias, epsilon):
    normed, inverse, total = torch.ops.npu.npu_add_rms_norm(x, residual, weight, epsilon)
    return normed if bias is None else normed + bias, inverse, total


@cache
def _run_on_cpu_tensors():
    """vllm-ascend registers its Python ops for NPU tensors only."""
    library = torch.library.Library("vllm", "IMPL")
    ops = {"unquantized_gemm": "linear", "triton_split_qkv_rmsnorm_mrope": FUSED_MROPE}
    for name, module in ops.items():
        library.impl(name, getattr(import_module(f"vllm_ascend.ops.{module}"), name), "CPU")
    library.impl("quantize", import_module("vllm_ascend.ops.register_custom_ops")._quantize_impl, "CPU")
    if hasattr(torch.ops.vllm, "maybe_chunk_residual"):  # in 0.23. It cuts the residual only on several ranks.
        library.impl("maybe_chunk_residual", lambda x, residual: residual, "CPU")
    import_module("vllm_ascend.utils")._CUSTOM_OP_ENABLED = False  # torch_npu's ops then stand in for its C++ ones
    sys.modules["vllm_ascend.vllm_ascend_C"] = ModuleType("vllm_ascend_C")  # 0.30's norm insists on this one
    torch.ops._C_ascend.npu_add_rms_norm_bias = _add_rms_norm_bias
    # It passes strided heads, which the documentation does not allow. Our calls go straight to the op, which refuses.
    attend = torch.ops.npu.npu_fused_infer_attention_score
    import_module("torch_npu").npu_fused_infer_attention_score = lambda query, key, value, **options: attend(
        query.contiguous(), key.contiguous(), value.contiguous(), **options
    )
    # In 0.35 this keeps a tensor on the card, for the experts.
    import_module("vllm_ascend.distributed.device_communicators.npu_communicator")._NpuAll2AllManager = lambda *_: None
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
    """The embeddings and ops of the tower that `bench` times as vLLM's. Call it before `load_model` helps it."""
    from vllm.distributed import destroy_distributed_environment, destroy_model_parallel

    from vllm_ascend_vit.hosts.vllm.stock_tower import StockTower

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    peer = StockTower(visual, "weights")
    _run_on_cpu_tensors()
    with Observer() as observer:
        embeddings = peer(pixels, grids)
    destroy_model_parallel()
    destroy_distributed_environment()
    return embeddings, set(observer.ops)


def engine_config(checkpoint, *flags):
    """What vLLM and vllm-ascend make of `vllm serve checkpoint flags`."""
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    arguments = parser.parse_args(["--model", str(checkpoint), *flags])
    return AsyncEngineArgs.from_cli_args(arguments).create_engine_config()


def _start_worker(config):
    """The process group that is already there, if any, becomes the tensor-parallel group."""
    from vllm import distributed

    from vllm_ascend_vit.hosts.vllm.stock_tower import install_ascend_ops

    install_ascend_ops(config)
    _run_on_cpu_tensors()
    if version("triton-ascend") == "3.2.0":
        _complete_interpreter()

    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    distributed.init_distributed_environment(dist.get_world_size(), dist.get_rank(), local_rank=0, backend="gloo")
    if not distributed.model_parallel_is_initialized():
        distributed.initialize_model_parallel(dist.get_world_size(), backend="gloo")
        Finalize(None, distributed.destroy_model_parallel, exitpriority=0)  # frees its shared memory at exit


@torch.no_grad()
def load_model(config, stock=False):
    """The steps of vLLM's loader, which would itself put the model on the card. `stock` leaves the plugin out."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model_loader, utils
    from vllm.utils.torch_utils import set_default_torch_dtype

    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        _start_worker(config)
        model_class = utils.get_model_cls(config.model_config)
        model = utils.initialize_model(config, model_class=model_class.__base__ if stock else model_class)
        get_model_loader(config.load_config).load_weights(model, config.model_config)
        utils.process_weights_after_loading(model, config.model_config, torch.device("cpu"))
    return model.eval().requires_grad_(False)
