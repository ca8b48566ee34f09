"""vLLM's real config, loader and model classes on the ranks of a `RankPool`, with no server around them."""

import logging
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from multiprocessing.util import Finalize
from typing import Any, NamedTuple
from unittest.mock import patch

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
from vllm_ascend_vit.hosts.vllm.preprocessing.transport import pack
from vllm_ascend_vit.media.compact import Normalisation, Patches
from vllm_ascend_vit.tower import runner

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


def compact_beside_full(model):
    """A video of two equal frames, as our front end sends it and as vLLM's does: the embeddings, and how many patches
    our tower ran."""
    frame = torch.randint(256, (1, 24, 3, 2, model.visual.patch_size**2), generator=torch.Generator().manual_seed(0))
    raw_bytes = getattr(getattr(model.visual, "input_norm", None), "input_dtype", None) == torch.uint8
    item = Patches(frame.byte(), [0, 0], 2, None if raw_bytes else Normalisation((127.5,) * 3, (127.5,) * 3))
    full = frame.flatten(2).flatten(0, 1).repeat(2, 1)
    full = full.byte() if raw_bytes else ((full - 127.5) / 127.5).to(model.visual.dtype)
    results = []
    for inputs in ({"video_patches": [pack(item, 0)]}, {"pixel_values_videos": full}):
        with patch.object(runner, "run_pass", wraps=runner.run_pass) as run_pass:
            (embeddings,) = model.embed_multimodal(**inputs, video_grid_thw=torch.tensor([[2, 4, 6]]))
        plans = [call.args[2] for call in run_pass.call_args_list]
        results.append((embeddings, sum(one.patches(rank) for one in plans for rank in range(len(one.shards)))))
    return results


def outcome_of(engine):
    # 0.36 would take the pixels for raw bytes and normalise them again.
    vars(engine.model.visual)["input_norm"] = torch.Tensor.to
    with Observer() as observer:
        embeddings = embed(engine.model)
    return Outcome(engine.log, embeddings, len(observer.exchanges()))
