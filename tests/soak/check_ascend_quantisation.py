"""Which of vllm-ascend's quantised checkpoints get our tower. Runs in its environment, so pytest is told the file."""

import json
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
from safetensors import safe_open

from tests.ascend.worker import build_model
from tests.support.checkpoints import random_checkpoint

model = None  # in the worker


def start_worker(checkpoint):
    global model
    model = build_model(checkpoint, ours_first=True)


def obstacle_with(checkpoint, quantised, ranks):
    """When the weights whose names hold `quantised` are W8A8, as ModelSlim describes them."""
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader.utils import configure_quant_config

    from vllm_ascend_vit.hosts.vllm.obstacles import tower_obstacle

    with safe_open(checkpoint / "model.safetensors", "pt") as weights:
        names = weights.keys()
    description = {name: "W8A8" if quantised in name else "FLOAT" for name in names}
    (checkpoint / "quant_model_description.json").write_text(json.dumps(description))

    config = EngineArgs(model=str(checkpoint), quantization="ascend", enforce_eager=True).create_engine_config()
    config.parallel_config.tensor_parallel_size = ranks  # late, or vLLM would count the cards
    with set_current_vllm_config(config):
        configure_quant_config(config.quant_config, type(model))
        return tower_obstacle(config, prefix="")


@pytest.fixture(scope="module")
def obstacle(tmp_path_factory):
    checkpoint = random_checkpoint(tmp_path_factory.mktemp("model"))
    with ProcessPoolExecutor(1, get_context("spawn")) as worker:
        worker.submit(start_worker, checkpoint).result()
        yield lambda quantised, ranks: worker.submit(obstacle_with, checkpoint, quantised, ranks).result()


@pytest.mark.parametrize("layer", ["blocks.1.attn.proj", "blocks.2.mlp.linear_fc2", "merger.linear_fc2"])
def test_a_quantised_row_parallel_layer_keeps_the_stock_tower(obstacle, layer):
    assert f"vllm-ascend quantises visual.{layer}" in obstacle(layer, ranks=2)


@pytest.mark.parametrize(("quantised", "ranks"), [("language_model", 2), ("attn.qkv", 2), ("attn.proj", 1)])
def test_other_quantised_checkpoints_get_our_tower(obstacle, quantised, ranks):
    assert obstacle(quantised, ranks) is None
