"""A rank count that the language model accepts, but that does not divide the tower's heads."""

import numpy as np

from tests.serving.recording import NEW_TOKENS, PROMPTS, plans_in
from tests.support.checkpoints import random_checkpoint
from tests.support.environments import serve_on
from vllm_ascend_vit.tools.server import STOCK

DIVISIBLE_BY_THREE = {"num_attention_heads": 6, "num_key_value_heads": 3, "intermediate_size": 384, "vocab_size": 384}


def answers(model, **options):
    with serve_on("0.23", model, args=["--dtype", "float32"], **options) as server:
        replies = [
            server.chat(*parts, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=True) for parts in PROMPTS.values()
        ]
        return [
            [step["logprob"] for step in reply["choices"][0]["logprobs"]["content"]] for reply in replies
        ], server.log


def test_four_heads_on_three_ranks_match_stock_on_one(tmp_path):
    model = random_checkpoint(tmp_path, text=DIVISIBLE_BY_THREE)
    ours, log = answers(model, tp=3, env={"VLLM_ASCEND_VIT_PLAN": "shared", "VLLM_ASCEND_VIT_LOG_PLANS": "1"})
    np.testing.assert_allclose(ours, answers(model, env=STOCK)[0], rtol=0, atol=1e-4)
    assert {plan.rank for plan in plans_in(log) if plan.shared} == {0, 1, 2}
