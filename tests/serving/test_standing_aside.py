"""What the plugin does not support, it leaves as vLLM made it."""

import subprocess
import sys

from transformers import Qwen3Config, Qwen3ForCausalLM

from tests.serving.recording import MROPE, ROTARY_PACK, VOCABULARY, assert_same_logprobs, record
from tests.support.checkpoints import TEXT, make_processor


def test_an_unsupported_tower_feature_keeps_the_stock_tower_and_says_why(checkpoints, stock):
    args = ["--compilation-config", '{"cudagraph_mm_encoder": true}']
    recording = record(checkpoints["dense"], "0.23", tp=2, args=args, prompts=["one image"])

    reply = recording.replies["one image"]
    assert "stock tower (encoder graphs" in recording.startup_log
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


def test_an_unsupported_version_keeps_its_models_and_says_why():
    script = """
import vllm
from vllm.plugins import load_general_plugins

vllm.__version__ = "0.30.0"
stock = dict(vllm.ModelRegistry.models)
load_general_plugins()
assert vllm.ModelRegistry.models == stock
"""
    result = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert result.returncode == 0, result.stdout
    assert "vllm-ascend-vit is off: vLLM 0.30.0 is not supported" in result.stdout
