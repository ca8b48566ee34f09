"""On two ranks with the plugin, each family answers as stock vLLM does, and does so with our towers and our mrope."""

import re

import pytest

from tests.models.families.servers import SETUPS
from tests.serving.recording import MROPE, NEW_TOKENS, ROTARY_PACK, assert_same_logprobs, plans_in
from tests.support.families import AUDIO, DECODER, QWEN2_5_VISION, QWEN3_5_TEXT, QWEN3_VISION

each_setup = pytest.mark.parametrize("setup", SETUPS, ids=str)


def with_prompts(is_wanted):
    cases = [(setup, prompt) for setup in SETUPS for prompt in setup.prompts if is_wanted(prompt)]
    return pytest.mark.parametrize(("setup", "prompt"), cases, ids=str)


@pytest.fixture
def ours(recordings, setup):
    return recordings[setup].result()


@with_prompts(lambda _: True)
def test_logprobs_match_stock(recordings, setup, ours, prompt):
    assert_same_logprobs(ours.replies[prompt], recordings[setup.reference].result().replies[prompt].logprobs)


@each_setup
def test_one_line_says_that_every_part_is_ours(ours):
    [line] = re.findall(r"vllm-ascend-vit \S+ is on:.*", ours.startup_log)
    assert "stock" not in line


@each_setup
def test_our_mrope_runs_in_every_attention_layer_of_every_step(setup, ours):
    hybrid = setup.family.startswith("qwen3_5")
    layers = QWEN3_5_TEXT["layer_types"].count("full_attention") if hybrid else DECODER["num_hidden_layers"]
    steps = NEW_TOKENS + 1  # the prompt is prefilled in two chunks
    assert [calls[MROPE] for calls in ours.replies["text"].calls] == [steps * layers] * 2


@each_setup
def test_the_language_model_is_compiled_only_when_asked(setup, ours):
    for calls in ours.replies["text"].calls:
        assert any("CompiledFxGraph" in name for name in calls) == setup.compiled


@each_setup
def test_our_towers_run_for_pictures_and_sound_only(ours):
    for prompt, reply in ours.replies.items():
        assert [calls[ROTARY_PACK] > 0 for calls in reply.calls] == [prompt != "text"] * 2, prompt


@with_prompts(lambda prompt: prompt in ("one image", "long recording"))
def test_one_input_is_split_over_both_ranks(setup, ours, prompt):
    if prompt == "long recording":
        total, blocks = 19 * 13 + 5, AUDIO["encoder_layers"]
    elif setup.family == "qwen2_5_vl":
        total, blocks = 16 * 26, QWEN2_5_VISION["depth"]
    else:
        total, blocks = 14 * 22, QWEN3_VISION["depth"]
    reply = ours.replies[prompt]
    plans = sorted(plans_in(reply.log))
    assert [(plan.rank, plan.ranks, plan.total) for plan in plans] == [(0, 2, total), (1, 2, total)]
    assert sum(plan.shared for plan in plans) == total
    assert all(plan.shared > total / 3 for plan in plans)
    # The profiler bears the log out: each rank ran every block.
    assert [calls[ROTARY_PACK] for calls in reply.calls] == [blocks] * 2
