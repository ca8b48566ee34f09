"""vLLM's own tower outside a server, as a peer to measure against."""

from collections.abc import Sequence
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
from vllm.model_executor.models.qwen3_vl import Qwen3_VisionTransformer
from vllm.model_executor.models.vision import run_dp_sharded_mrope_vision_model
from vllm.utils.torch_utils import set_default_torch_dtype

from vllm_ascend_vit.devices import device_for
from vllm_ascend_vit.planning.plan import Grid


class StockTower:
    """Takes the weights of a transformers vision model, and makes the whole world its tensor-parallel group."""

    def __init__(self, source: Any, mode: Literal["weights", "data"]) -> None:
        rank, ranks, table = dist.get_rank(), dist.get_world_size(), source.pos_embed.weight
        with TemporaryDirectory() as folder:
            # vLLM checks the language model's heads against the ranks, though none is built.
            text = {"num_attention_heads": ranks, "num_key_value_heads": ranks, "hidden_size": 128 * ranks}
            config = Qwen3VLConfig(vision_config=source.config.to_dict(), text_config=text)
            config.architectures = ["Qwen3VLForConditionalGeneration"]
            config.save_pretrained(folder)
            model_config = ModelConfig(
                model=folder, dtype=table.dtype, skip_tokenizer_init=True, enforce_eager=True, mm_encoder_tp_mode=mode
            )
            parallel_config = ParallelConfig(tensor_parallel_size=ranks, distributed_executor_backend="mp")
            vllm_config = VllmConfig(model_config=model_config, parallel_config=parallel_config)

        with set_current_vllm_config(vllm_config):
            device_for(table.device).install_vllm_ops(vllm_config)
            init_distributed_environment(ranks, rank, local_rank=rank, backend=dist.get_backend())
            initialize_model_parallel(ranks)
            Finalize(None, destroy_model_parallel, exitpriority=0)  # frees its shared memory as the rank exits
            with set_default_torch_dtype(table.dtype), table.device:
                self.visual = Qwen3_VisionTransformer(source.config)
            self.visual.load_weights(source.state_dict().items())
            process_weights_after_loading(self.visual, model_config, table.device)
        self._mode = mode

    def __call__(self, pixel_values: Tensor, grids: Sequence[Grid]) -> Tensor:
        grid_thw = [list(grid) for grid in grids]
        if self._mode == "weights":
            return self.visual(pixel_values, grid_thw)
        return torch.cat(run_dp_sharded_mrope_vision_model(self.visual, pixel_values, grid_thw, rope_type="rope_3d"))
