"""vLLM's real config, loader and model classes on the ranks of a `RankPool`, with no server around them."""

import logging
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from multiprocessing.util import Finalize
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    destroy_model_parallel,
    init_distributed_environment,
    initialize_model_parallel,
    model_parallel_is_initialized,
)
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import registry
from vllm.model_executor.offloader import create_offloader, set_offloader

from tests.support.observers import Observer
from tests.support.towers import pixels_for

GRIDS = [[1, 10, 6], [1, 4, 4]]
DEFAULTS = {"dtype": "float32", "enforce_eager": True, "max_model_len": 4096, "tensor_parallel_size": 2}


class Loaded(NamedTuple):
    model: Any
    config: Any
    log: str


class Outcome(NamedTuple):
    log: str
    embeddings: torch.Tensor
    exchanges: int


@contextmanager
def loaded(checkpoint, mm_encoder_only=False, enable_tower_connector_lora=False, before_settling=id, **options):
    """The model as a worker loads it, given these engine arguments."""
    registry._run_in_subprocess = lambda function: function()  # or each class would cost another import of vLLM
    config = EngineArgs(model=str(checkpoint), **DEFAULTS | options).create_engine_config()
    # Set late, since 0.36 refuses them for its CPU model runner, which is not used here.
    config.model_config.multimodal_config.mm_encoder_only = mm_encoder_only
    if enable_tower_connector_lora:
        config.lora_config.enable_tower_connector_lora = True
    logger, handler = logging.getLogger("vllm_ascend_vit"), BufferingHandler(capacity=100)
    with set_current_vllm_config(config), torch.no_grad():
        if not model_parallel_is_initialized():
            init_distributed_environment(dist.get_world_size(), dist.get_rank(), local_rank=0, backend="gloo")
            initialize_model_parallel(dist.get_world_size())
            Finalize(None, destroy_model_parallel, exitpriority=0)  # frees its shared memory as the rank exits
        set_offloader(create_offloader(config.offload_config))
        logger.addHandler(handler)
        try:
            model = get_model(vllm_config=config)
            before_settling(model)
            model.takeover.settle()
        finally:
            logger.removeHandler(handler)
        yield Loaded(model, config, "\n".join(f"{one.levelname} {one.getMessage()}" for one in handler.buffer))


def randomise(model):
    """The towers: vLLM's dummy weights are too small for their layers to matter."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if name.startswith(("visual.", "audio_tower.")) and not weight.is_meta:
            weight.normal_(weight.ndim == 1, weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.2, generator=generator)


def embed(model, grids=GRIDS, pixels=None):
    """Through the method that vLLM's model runners call."""
    pixels = pixels_for(grids) if pixels is None else pixels
    return torch.cat(model.embed_multimodal(pixel_values=pixels, image_grid_thw=torch.tensor(grids)))


def outcome_of(engine):
    # 0.36 would take the pixels for raw bytes and normalise them again.
    vars(engine.model.visual)["input_norm"] = torch.Tensor.to
    with Observer() as observer:
        embeddings = embed(engine.model)
    return Outcome(engine.log, embeddings, len(observer.exchanges()))
