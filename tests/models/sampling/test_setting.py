"""The setting changes nothing while it is off, and stops the start wherever it could not act."""

import copy
import os
import sys
from importlib.metadata import entry_points
from operator import attrgetter
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import vllm
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.worker.worker_base import WorkerWrapperBase

from vllm_ascend_vit.hosts.vllm import probes, register, sampling
from vllm_ascend_vit.hosts.vllm.sampling.obstacles import config_obstacle
from vllm_ascend_vit.tools.server import cpu_environment

REFUSAL = "VLLM_ASCEND_VIT_PORTABLE_SAMPLING cannot be used: "


def offered():
    return [entry.value for entry in entry_points(group="vllm.logits_processors")]


def make_config(folder, **options):
    with patch.dict(os.environ, cpu_environment(sys.executable)):  # vLLM's CPU platform writes to it
        return EngineArgs(str(folder), max_model_len=128, enforce_eager=True, **options).create_engine_config()


@pytest.fixture(scope="module")
def config(folder):
    return make_config(folder)


@pytest.fixture
def start(config, monkeypatch, set_settings):
    """Load the plugin with these settings, and undo what it did afterwards."""
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    for owner, name in [(EngineArgs, "create_engine_config"), (WorkerWrapperBase, "initialize_from_config")]:
        monkeypatch.setattr(owner, name, getattr(owner, name))

    def load(**values):
        set_settings(**values)
        register()

    yield load
    sampling.install.cache_clear()


@pytest.mark.parametrize("values", [{}, {"ENABLE": "0", "PORTABLE_SAMPLING": "1"}])
def test_off_it_leaves_vllm_alone(start, values):
    methods = EngineArgs.create_engine_config, WorkerWrapperBase.initialize_from_config
    start(**values)
    assert offered() == []
    assert methods == (EngineArgs.create_engine_config, WorkerWrapperBase.initialize_from_config)


def test_loading_twice_offers_one_processor(start):
    start(PORTABLE_SAMPLING="1")
    start(PORTABLE_SAMPLING="1")
    assert offered() == ["vllm_ascend_vit.hosts.vllm.sampling.v2:PortableSampling"]


def test_a_logprobs_mode_is_refused_if_it_would_see_the_draw(start, folder):
    start(PORTABLE_SAMPLING="1")
    make_config(folder, logprobs_mode="raw_logits")
    for mode in ("processed_logits", "processed_logprobs"):
        with pytest.raises(ValueError, match=f"{REFUSAL}--logprobs-mode {mode}"):
            make_config(folder, logprobs_mode=mode)


# vLLM's CPU runner rejects some of these before we can, so they are set on a finished config.
@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        (lambda config: config, "speculative_config", {"method": "ngram"}, "speculative decoding"),
        (lambda config: config, "watermark_config", {"key": 1}, "watermarking"),
        (lambda config: config, "additional_config", {"enable_reduce_sample": True}, "enable_reduce_sample"),
        (attrgetter("model_config"), "logits_processors", ["other:Processor"], "--logits-processors"),
    ],
)
def test_features_that_conflict_are_named(config, owner, name, value, reason):
    changed = copy.deepcopy(config)
    assert not getattr(owner(changed), name)
    setattr(owner(changed), name, value)
    assert config_obstacle(config) is None
    assert reason in config_obstacle(changed)


def test_a_runner_that_left_the_processor_out_is_refused(start, config, monkeypatch):
    start(PORTABLE_SAMPLING="1")
    monkeypatch.setattr(sampling, "get_pp_group", lambda: SimpleNamespace(is_last_rank=True))
    wrapper = WorkerWrapperBase()
    wrapper.vllm_config = config
    runner = SimpleNamespace(sampler=SimpleNamespace(logits_processors=[object()]))
    wrapper.worker = SimpleNamespace(vllm_config=config, model_runner=runner, initialize_from_config=lambda _: None)
    with pytest.raises(ValueError, match=f"{REFUSAL}.* runs no custom logits processors"):
        wrapper.initialize_from_config([None])


def test_model_runner_v2_is_refused_where_it_takes_no_processors(start, monkeypatch):
    monkeypatch.setattr(probes, "runner_v2_takes_processors", lambda: False)
    monkeypatch.setitem(vars(vllm.envs), "VLLM_USE_V2_MODEL_RUNNER", True)
    with pytest.raises(ValueError, match=f"{REFUSAL}this vLLM's model runner V2"):
        start(PORTABLE_SAMPLING="1")


def test_prompt_embeddings_are_refused_on_model_runner_v1_only(config):
    changed = copy.deepcopy(config)
    changed.model_config.enable_prompt_embeds = True
    assert config_obstacle(changed) is None
    changed.use_v2_model_runner = False
    assert "--enable-prompt-embeds" in config_obstacle(changed)
