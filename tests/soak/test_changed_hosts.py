"""Real servers whose vLLM was changed under the plugin: each starts, says what it found, and gives stock's answers."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.serving.recording import MROPE, ROTARY_PACK, assert_same_logprobs, record
from vllm_ascend_vit.tools.server import STOCK

PROMPTS = ("one image", "video", "text")
FIGURE = r"ours differs from vLLM's by [\d.e+-]+, and rounding explains [\d.e-]+"
OTHER_ARITHMETIC = "scaled_branch,bias_in_a_norm"
# Starting a server is the whole cost, so each has a change for both parts. None: that part stays ours.
REASONS = {
    OTHER_ARITHMETIC: (FIGURE, f"in layer 1 {FIGURE}"),
    "bytes_with_no_input_norm,states_before_positions": (FIGURE, r".* takes \(hidden_states, positions\)"),
    "missing_names": (".*AttributeError.*MultiModalBudget", ".*AttributeError.*RotaryEmbedding"),
    "sizes_before_pixels": (None, None),
}


@pytest.fixture(scope="module")
def recordings(checkpoint):
    """Only other arithmetic changes what stock answers."""

    def served(changes, env, tp):
        args = ["--worker-extension-cls", "tests.soak.changed_hosts.ChangedHost"] if changes else []
        return record(checkpoint, "0.36", tp=tp, env=env | {"HOST_CHANGES": changes}, args=args, prompts=PROMPTS)

    with ThreadPoolExecutor(2) as pool:
        stock = {("stock", changes): pool.submit(served, changes, STOCK, 1) for changes in ("", OTHER_ARITHMETIC)}
        yield stock | {changes: pool.submit(served, changes, {}, 2) for changes in REASONS}


@pytest.mark.parametrize("changes", REASONS)
def test_the_answers_are_stocks(recordings, changes):
    stock = recordings["stock", changes if changes == OTHER_ARITHMETIC else ""].result()
    for prompt, reply in recordings[changes].result().replies.items():
        assert_same_logprobs(reply, stock.replies[prompt].logprobs)


def test_other_arithmetic_gives_other_answers(recordings):
    before, after = (recordings["stock", changes].result().replies for changes in ("", OTHER_ARITHMETIC))
    assert all(np.abs(before[prompt].logprobs - after[prompt].logprobs).max() > 0.01 for prompt in PROMPTS)


@pytest.mark.parametrize("changes", REASONS)
def test_each_part_that_stands_aside_gets_one_warning_and_never_runs(recordings, changes):
    recording = recordings[changes].result()
    ran = recording.replies["one image"].our_operators()
    for part, operator, reason in zip(("tower", "mrope"), (ROTARY_PACK, MROPE), REASONS[changes], strict=True):
        warnings = re.findall(rf"WARNING.* keeps the stock {part}: {reason or ''}", recording.startup_log)
        assert (len(warnings), operator in ran) == ((1, False) if reason else (0, True)), recording.startup_log
    assert (" is on:" in recording.startup_log) == (REASONS[changes][0] is None)
