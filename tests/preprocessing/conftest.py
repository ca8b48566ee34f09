"""vLLM's real front end in this process, with no engine behind it. These tests run in each vLLM's environment."""

import functools
from typing import Any, NamedTuple

import pytest
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models import registry
from vllm.renderers import renderer_from_config
from vllm.renderers.hf import HfRenderer
from vllm.tokenizers import cached_tokenizer_from_config

from tests.support.checkpoints import random_checkpoint
from tests.support.families import family_checkpoint

MAX_PIXELS = 2**21


class FrontEnds(NamedTuple):
    ours: Any
    stock: Any

    @property
    def dtype(self):
        return self.stock.model_config.dtype


@pytest.fixture(scope="session")
def front_ends(tmp_path_factory):
    """For a family, and engine arguments."""

    @functools.cache
    def checkpoint(family):
        folder = tmp_path_factory.mktemp(family)
        if family == "qwen3_vl":
            return random_checkpoint(folder, max_pixels=MAX_PIXELS)
        return family_checkpoint(folder, family, max_pixels=MAX_PIXELS)

    def build(family="qwen3_vl", change=id, **options):
        options = {"dtype": "bfloat16", "enforce_eager": True, "max_model_len": 8192} | options
        config = EngineArgs(model=str(checkpoint(family)), **options).create_engine_config()
        change(config)
        ours = renderer_from_config(config)
        return FrontEnds(ours, HfRenderer(config, cached_tokenizer_from_config(config.model_config)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "_run_in_subprocess", lambda function: function())  # each would import vLLM again
        yield build
