"""A step that would not give vLLM's result is left to vLLM, and the start-up line says why."""

import logging
from logging.handlers import BufferingHandler

import pytest
import torch
import vllm
from transformers import Qwen2VLImageProcessor, Qwen3VLVideoProcessor
from transformers.image_processing_backends import TorchvisionBackend
from vllm.model_executor.models.qwen3_vl import Qwen3VLMultiModalProcessor

from tests.preprocessing.support import assert_same, is_compact, render
from tests.preprocessing.test_same_answer import photo
from vllm_ascend_vit.hosts.vllm.preprocessing import video

KEEPS_ITS_DECODING = vllm.__version__.startswith("0.29.")


@pytest.fixture
def start(front_ends):
    """The log, and whether an image then takes our path."""

    def run(**options):
        logger, handler = logging.getLogger("vllm_ascend_vit"), BufferingHandler(capacity=100)
        logger.addHandler(handler)
        try:
            pair = front_ends(**options)
        finally:
            logger.removeHandler(handler)
        got, wanted = (render(renderer, {"image": [photo(0)]}) for renderer in pair)
        assert_same(got, wanted, pair.dtype)
        return "\n".join(f"{one.levelname} {one.getMessage()}" for one in handler.buffer), is_compact(got)

    return run


def change_result(monkeypatch, owner, method, change):
    stock = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *arguments, **options: change(stock(*arguments, **options)))


def test_as_it_is_every_step_is_ours(start):
    log, compact = start()
    assert compact
    assert "WARNING" not in log
    assert "our image preprocessing" in log and "our video preprocessing" in log
    assert ("our video decoding" in log) != KEEPS_ITS_DECODING


def test_the_comparison_starts_no_openmp_threads_before_the_engine_is_forked(front_ends, monkeypatch):
    threads, before = set(), torch.get_num_threads()
    change_result(monkeypatch, TorchvisionBackend, "resize", lambda x: (threads.add(torch.get_num_threads()), x)[1])
    torch.set_num_threads(2)
    try:
        front_ends()
    finally:
        torch.set_num_threads(before)
    assert threads == {1}


def test_a_resize_that_differs_in_one_bit(start, monkeypatch):
    def flip(pictures):
        pictures[..., 40, 40] ^= 1
        return pictures

    change_result(monkeypatch, TorchvisionBackend, "resize", flip)
    log, compact = start()
    assert not compact
    assert "WARNING vllm-ascend-vit keeps the stock image preprocessing: its pixel_values differ from vLLM's" in log
    assert "keeps the stock video preprocessing: its pixel_values_videos differ" in log


def test_a_change_to_videos_costs_only_videos(start, monkeypatch):
    def reverse(result):
        result["pixel_values_videos"] = result["pixel_values_videos"].flip(0)
        return result

    change_result(monkeypatch, Qwen3VLVideoProcessor, "_preprocess", reverse)
    log, compact = start()
    assert compact
    assert "keeps the stock video preprocessing" in log


def test_a_vllm_that_reads_the_pixels(start, monkeypatch):
    def read(result):
        features = result[1] if isinstance(result, tuple) else result
        torch.isfinite(features.get("pixel_values", torch.zeros(1)))
        return result

    change_result(monkeypatch, Qwen3VLMultiModalProcessor, "_apply_hf_processor_main", read)
    log, compact = start()
    assert not compact
    assert "stock image preprocessing (vLLM calls isfinite on the pixels)" in log


def test_a_processor_of_another_plugin_stays_in_charge(start, monkeypatch):
    monkeypatch.setattr(Qwen3VLMultiModalProcessor, "__module__", "vllm_ascend.models")
    log, compact = start()
    assert not compact
    assert "stock preprocessing (vllm_ascend.models has a processor of its own)" in log


def test_a_checkpoints_own_processor_stays_in_charge(start, monkeypatch):
    monkeypatch.setattr(Qwen2VLImageProcessor, "__module__", "transformers_modules.mine")
    assert not start()[1]


def test_a_server_option_that_we_lack(start):
    log, compact = start(mm_processor_kwargs={"resample": 2})
    assert not compact
    assert "stock image preprocessing (it does not resize bicubically)" in log
    assert "WARNING" not in log


def test_encoder_graphs(start):
    log, compact = start(change=lambda config: setattr(config.compilation_config, "cudagraph_mm_encoder", True))
    assert not compact
    assert "stock preprocessing (encoder graphs" in log


@pytest.mark.skipif(KEEPS_ITS_DECODING, reason="its video decoding stays its own")
def test_a_loader_that_gives_other_frames(start, monkeypatch):
    change_result(monkeypatch, video, "_read_thinned", lambda result: (result[0][::-1], result[1]))
    assert "keeps the stock video decoding: its frames differ from vLLM's" in start()[0]


def test_when_the_plugin_is_required_a_difference_stops_the_server(start, monkeypatch, set_settings):
    set_settings(ENABLE="required")
    change_result(monkeypatch, TorchvisionBackend, "resize", lambda pictures: pictures.flip(-1))
    with pytest.raises(RuntimeError, match="would keep the stock image preprocessing"):
        start()
