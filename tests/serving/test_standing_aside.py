"""What the plugin does not support, it leaves as vLLM made it."""

import re

from transformers import Qwen3Config, Qwen3ForCausalLM

from tests.serving.recording import MROPE, ROTARY_PACK, VOCABULARY, assert_same_logprobs, record
from tests.support.checkpoints import TEXT, make_processor


def test_an_unsupported_tower_feature_keeps_the_stock_tower_and_says_why(checkpoints, stock):
    args = ["--compilation-config", '{"cudagraph_mm_encoder": true}']
    recording = record(checkpoints["dense"], "0.23", tp=2, args=args, prompts=["one image"])

    reply = recording.replies["one image"]
    assert "is partly on: stock tower (encoder graphs" in recording.startup_log
    assert len(re.findall(r"WARNING.* keeps the stock tower: encoder graphs", recording.startup_log)) == 1
    assert ROTARY_PACK not in reply.our_operators()
    assert MROPE in reply.our_operators()
    assert_same_logprobs(reply, stock("0.23", "dense").replies["one image"].logprobs)


def test_another_model_is_untouched(tmp_path):
    # vLLM builds Qwen3 from the same attention class as Qwen3-VL's language model.
    config = Qwen3Config(**TEXT | {"vocab_size": VOCABULARY, "rope_parameters": None})
    Qwen3ForCausalLM(config).save_pretrained(tmp_path)
    make_processor().tokenizer.save_pretrained(tmp_path)

    recording = record(tmp_path, "0.36", prompts=["text"])
    assert " is on:" not in recording.startup_log
    assert recording.replies["text"].our_operators() == set()
