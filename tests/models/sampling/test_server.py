"""Through `vllm serve` in float32, a seeded request gets the tokens that transformers and mmh3 predict."""

import re
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import NamedTuple

import httpx
import pytest
import torch

from tests.models.sampling.oracle import logits_of, predict
from tests.support.checkpoints import make_tokenizer
from tests.support.environments import PYTHONS, serve_on
from vllm_ascend_vit.tools.chat import MODEL_NAME

TOKENIZER = make_tokenizer()
EOS, LETTERS = TOKENIZER.eos_token_id, TOKENIZER.encode("abcdefghijklm")
TOKENS, CHOICES = 24, 8
SHORT, LONG = TOKENIZER.encode("Once upon a time"), TOKENIZER.encode("A prompt that takes three steps to prefill. " * 2)
# A step takes 32 tokens, and the cache holds fewer than CHOICES finished requests.
ARGS = ["--dtype", "float32", "--max-model-len", 128, "--max-num-batched-tokens", 32, "--block-size", 32]
ARGS += ["--num-gpu-blocks-override", 11, "--no-enable-prefix-caching"]


class Case(NamedTuple):
    options: dict
    prompt: list = SHORT
    allowed: list | None = None


def case(prompt=SHORT, allowed=None, **options):
    return Case({"temperature": 1.0, "max_tokens": TOKENS, "ignore_eos": True} | options, prompt, allowed)


# No case has allowed_token_ids: in a batch, vLLM 0.23 can apply that list to the wrong request.
CASES = {
    "plain": case(seed=0),
    "chunked prefill": case(LONG, seed=0),
    "temperature": case(seed=1, temperature=0.4),
    "top-k": case(seed=2, top_k=5),
    "top-p": case(seed=3, top_p=0.3),
    "min-p": case(seed=4, min_p=0.3),
    "all filters": case(LONG, seed=5, temperature=1.6, min_p=0.2, top_k=30, top_p=0.6),
    "penalties": case(seed=6, top_k=3, repetition_penalty=1.3, frequency_penalty=0.5, presence_penalty=0.5),
    "bias and min_tokens": case(seed=7, logit_bias={EOS: 30, LETTERS[0]: 4}, min_tokens=9, ignore_eos=False),
    "structured output": case(allowed=LETTERS, seed=9, top_k=4, structured_outputs={"regex": "[a-m]{40}"}),
    "logprobs": case(seed=10, temperature=0.7, top_k=5, logprobs=3),
    "lowest seed": case(seed=-(2**63)),
    "highest seed": case(seed=2**63 - 1),
    "negative seed": case(seed=-7),
    "greedy": case(temperature=0),
    "seeded and greedy": case(temperature=0, seed=11),
}
UNSEEDED = {"no seed": case(n=2), "seed -1": case(n=2, seed=-1)}
MANY = case(seed=2**32 - 3, n=CHOICES)


class Replies(NamedTuple):
    alone: dict
    batched: dict
    many: list
    preemptions: float
    log: str


def record(folder, version, tp):
    env = {"VLLM_ASCEND_VIT_PORTABLE_SAMPLING": "1"}
    with serve_on(version, folder, tp=tp, gpu_runner=tp > 1, args=ARGS, env=env) as server:

        def complete(case):
            body = {"model": MODEL_NAME, "prompt": case.prompt, "return_token_ids": True} | case.options
            return server.post("/v1/completions", return_tokens_as_token_ids=True, **body)["choices"]

        many = complete(MANY)
        metrics = httpx.get(f"{server.url}/metrics", trust_env=False).text
        preemptions = float(re.search(r"^vllm:num_preemptions_total\S* (\S+)", metrics, re.MULTILINE)[1])
        alone = {name: complete(each) for name, each in CASES.items()}
        mixed = dict(sorted((CASES | UNSEEDED).items()))
        with ThreadPoolExecutor(len(mixed)) as pool:
            batched = dict(zip(mixed, pool.map(complete, mixed.values()), strict=True))
        return Replies(alone, batched, many, preemptions, server.log)


@pytest.fixture(scope="module")
def recordings(folder):
    with ThreadPoolExecutor(2) as pool:
        return {setup: pool.submit(record, folder, *setup) for setup in product(PYTHONS, (2, 1))}


@pytest.fixture(params=list(product(PYTHONS, (1, 2))), ids=lambda setup: "{}-tp{}".format(*setup))
def replies(request, recordings):
    return recordings[request.param].result()


def tokens_in(choices):
    return [choice["token_ids"] for choice in sorted(choices, key=lambda choice: choice["index"])]


@pytest.mark.parametrize("name", CASES)
def test_tokens_are_those_predicted_alone_and_in_a_batch(model, replies, name):
    (tokens,), (options, prompt, allowed) = tokens_in(replies.alone[name]), CASES[name]
    assert len(tokens) == options.get("min_tokens", TOKENS - 1) + 1
    assert tokens == predict(model, prompt, tokens, options, allowed)
    assert tokens_in(replies.batched[name]) == [tokens]


def test_all_versions_and_rank_counts_agree(recordings):
    first, *others = (
        {name: tokens_in(choices) for name, choices in recording.result().alone.items()}
        for recording in recordings.values()
    )
    assert others == [first] * 3


def test_choices_take_consecutive_seeds_and_survive_preemption(model, replies):
    assert replies.preemptions > 0
    assert [len(tokens) for tokens in tokens_in(replies.many)] == [TOKENS] * CHOICES
    for index, tokens in enumerate(tokens_in(replies.many)):
        assert tokens == predict(model, MANY.prompt, tokens, MANY.options | {"seed": MANY.options["seed"] + index})


@pytest.mark.parametrize("name", UNSEEDED)
def test_unseeded_requests_still_vary(model, replies, name):
    first, second = tokens_in(replies.batched[name])
    assert first != second
    assert first != predict(model, SHORT, first, UNSEEDED[name].options | {"seed": -1})


def test_logprobs_are_the_models_own(model, replies):
    (choice,) = replies.batched["logprobs"]
    expected = logits_of(model, SHORT, choice["token_ids"]).log_softmax(1)
    for row, token, top in zip(expected, choice["token_ids"], choice["logprobs"]["top_logprobs"], strict=True):
        got = {int(key.removeprefix("token_id:")): value for key, value in top.items()}
        assert set(got) == {token, *row.topk(3).indices.tolist()}
        torch.testing.assert_close(row.new_tensor(list(got.values())), row[list(got)], atol=1e-4, rtol=0)


def test_one_line_says_that_it_is_on(replies):
    assert replies.log.count("portable sampling is on") == 1
