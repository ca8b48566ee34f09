"""vLLM's own tower outside a server, as a peer to measure against."""

from collections.abc import Sequence
from importlib import import_module
from multiprocessing.util import Finalize
from tempfile import TemporaryDirectory
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import Qwen3VLConfig
from vllm.config import ModelConfig, ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import destroy_model_parallel, init_distributed_environment, initialize_model_parallel
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.model_executor.models.vision import run_dp_sharded_mrope_vision_model
from vllm.utils.torch_utils import set_default_torch_dtype

from vllm_ascend_vit.devices import Npu, device_for
from vllm_ascend_vit.models import kind_of, shape_from_config
from vllm_ascend_vit.planning.plan import Grid
from vllm_ascend_vit.planning.shape import AudioShape


def install_ascend_ops(vllm_config: VllmConfig) -> None:
    """Put in the layers and patches that vllm-ascend's worker does as it starts."""
    utils = import_module("vllm_ascend.utils")
    utils.adapt_patch(is_global_patch=True)
    utils.adapt_patch()
    utils.register_ascend_customop(vllm_config)
    ascend_config = import_module("vllm_ascend.ascend_config").init_ascend_config(vllm_config)
    if hasattr(utils, "set_weight_prefetch_method"):  # in 0.23, whose RMSNorm and gated MLP ask for it
        utils.set_weight_prefetch_method(ascend_config.weight_prefetch_config)
    import_module("vllm_ascend.ops.triton.triton_utils").init_device_properties_triton()


class StockTower:
    """Takes the weights of a transformers tower, and makes the whole world its tensor-parallel group."""

    def __init__(self, source: Any, mode: Literal["weights", "data"]) -> None:
        self._shape = shape_from_config(source.config)
        kind, rank, ranks = kind_of(self._shape), dist.get_rank(), dist.get_world_size()
        weight, (module, name) = source.get_parameter(kind.float_weight), kind.vllm_class
        with TemporaryDirectory() as folder:
            # vLLM checks the language model's heads against the ranks, though none is built.
            text = {"num_attention_heads": ranks, "num_key_value_heads": ranks, "hidden_size": 128 * ranks}
            config = Qwen3VLConfig(text_config=text)
            config.architectures = ["Qwen3VLForConditionalGeneration"]
            config.save_pretrained(folder)
            model_config = ModelConfig(
                model=folder, dtype=weight.dtype, skip_tokenizer_init=True, enforce_eager=True, mm_encoder_tp_mode=mode
            )
            parallel_config = ParallelConfig(tensor_parallel_size=ranks, distributed_executor_backend="mp")
            vllm_config = VllmConfig(model_config=model_config, parallel_config=parallel_config)

        with set_current_vllm_config(vllm_config):
            if isinstance(device_for(weight.device), Npu):
                install_ascend_ops(vllm_config)
            init_distributed_environment(ranks, rank, local_rank=rank, backend=dist.get_backend())
            initialize_model_parallel(ranks)
            Finalize(None, destroy_model_parallel, exitpriority=0)  # frees its shared memory as the rank exits
            with set_default_torch_dtype(weight.dtype), weight.device:
                self.tower = getattr(import_module(f"vllm.model_executor.models.{module}"), name)(source.config)
            self.tower.load_weights(source.state_dict().items())
            process_weights_after_loading(self.tower, model_config, weight.device)
        self._mode = mode

    def __call__(self, values: Tensor, grids: Sequence[Grid]) -> Tensor:
        if isinstance(self._shape, AudioShape):
            steps, patches = torch.tensor([(grid[0], self._shape.patches(grid)) for grid in grids]).T
            return self.tower(values, steps, patches)
        grid_thw = [list(grid) for grid in grids]
        if self._mode == "weights":
            return self.tower(values, grid_thw)
        return torch.cat(run_dp_sharded_mrope_vision_model(self.tower, values, grid_thw, rope_type="rope_3d"))
