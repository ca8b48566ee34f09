"""Starts a server, sends it a fixed set of prompts and records everything that the tests look at."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForMultimodalLM, AutoProcessor

from tests.support.checkpoints import make_processor
from tests.support.environments import serve_on

MROPE, ROTARY_PACK = "vllm_ascend_vit_cpu::mrope", "vllm_ascend_vit_cpu::rotary_pack"
OP_COUNTER = "tests.serving.op_counter.OpCounter"
NEW_TOKENS = 6
VOCABULARY = len(make_processor().tokenizer)


def _noise(seed, height, width):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


# No picture appears twice, or vLLM would take it from its encoder cache. The first has 77 tokens, so two ranks get
# uneven shards, and its prefill is cut inside the picture.
PROMPTS = {
    "one image": [_noise(0, 224, 352), "What is this?"],
    "several images": [_noise(1, 96, 160), "and", _noise(2, 64, 64), _noise(3, 192, 96), "Which is wider?"],
    "video": [[_noise(seed, 96, 128) for seed in range(4, 10)], "What happens?"],
    "text": ["Rotary positions matter only once a prompt is long enough to have some."],
}


@dataclass(frozen=True)
class Reply:
    tokens: list[int]
    logprobs: np.ndarray  # [new tokens, vocabulary]
    calls: list[Counter]  # on each rank, by the profiler's name for what was called
    log: str  # printed while the request ran

    def our_operators(self):
        assert all(calls["aten::linear"] for calls in self.calls), "the profiler did not see the model"
        return {name for calls in self.calls for name in calls if name.startswith("vllm_ascend_vit")}


@dataclass(frozen=True)
class Recording:
    startup_log: str
    replies: dict[str, Reply]
    on_gpu_runner: bool  # model runner V2, which accelerators use


class LoggedPlan(NamedTuple):
    rank: int
    ranks: int
    patches: int
    total: int
    shared: int
    whole: int


def plans_in(log):
    """What VLLM_ASCEND_VIT_LOG_PLANS wrote."""
    line = r"vllm-ascend-vit: rank (\d+) of (\d+) ran (\d+) of (\d+) patches \((\d+) shared, (\d+) whole\)"
    return [LoggedPlan(*map(int, numbers)) for numbers in re.findall(line, log)]


def assert_same_logprobs(reply, expected):
    assert reply.tokens == expected.argmax(-1).tolist()
    np.testing.assert_allclose(reply.logprobs, expected, rtol=0, atol=1e-4)


def record(model, version, *, env=None, tp=1, compiled=False, args=(), prompts=tuple(PROMPTS)):
    prompts = {name: PROMPTS[name] for name in prompts}
    return record_prompts(model, version, prompts, VOCABULARY, env=env, tp=tp, compiled=compiled, args=args)


def record_prompts(model, version, prompts, vocabulary, *, env=None, tp=1, compiled=False, args=()):
    """`record` for any model: `prompts` maps names to parts, and `vocabulary` is how many tokens it has."""
    limits = ["--dtype", "float32", "--max-num-batched-tokens", 64, "--max-logprobs", vocabulary]
    args = [*limits, "--return-tokens-as-token-ids", "--worker-extension-cls", OP_COUNTER, *args]
    env = (env or {}) | {"VLLM_SERVER_DEV_MODE": "1"}
    if compiled:  # or Inductor would keep vLLM's own mrope
        env = {"VLLM_ASCEND_VIT_KERNELS": "mrope=cpp"} | env
    with serve_on(version, model, tp=tp, gpu_runner=tp > 1, compiled=compiled, args=args, env=env) as server:
        startup_log, modules = server.log, server.post("/collective_rpc", method="runner_modules")["results"][0]
        replies = {name: _request(server, parts, vocabulary) for name, parts in prompts.items()}
        return Recording(startup_log, replies, "vllm.v1.worker.gpu.model_runner" in modules)


def _request(server, parts, vocabulary):
    log_start = len(server.log)
    server.post("/collective_rpc", method="start_counting_ops")
    tokens, logprobs = logprobs_of(server, parts, vocabulary)
    calls = server.post("/collective_rpc", method="stop_counting_ops")["results"]
    return Reply(tokens, logprobs, list(map(Counter, calls)), server.log[log_start:])


def logprobs_of(server, parts, vocabulary):
    """The greedy tokens, and [new tokens, vocabulary]."""
    reply = server.chat(*parts, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=True, top_logprobs=vocabulary)
    steps = reply["choices"][0]["logprobs"]["content"]
    logprobs = [[entry["logprob"] for entry in sorted(step["top_logprobs"], key=_token_id)] for step in steps]
    return list(map(_token_id, steps)), np.array(logprobs)


def _token_id(entry):
    return int(entry["token"].removeprefix("token_id:"))


def transformers_logprobs(checkpoint, parts, tokens):
    """In float32, at each step of a reply that is made of these tokens."""
    model = AutoModelForMultimodalLM.from_pretrained(checkpoint, dtype=torch.float32)
    inputs = AutoProcessor.from_pretrained(checkpoint).apply_chat_template(
        [{"role": "user", "content": list(map(_content, parts))}], tokenize=True, return_dict=True, return_tensors="pt"
    )
    output = getattr(model, "thinker", model).generate(
        **inputs,
        max_new_tokens=len(tokens),
        prefix_allowed_tokens_fn=lambda _, so_far: [tokens[len(so_far) - inputs["input_ids"].shape[1]]],
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.cat(output.logits).log_softmax(-1).numpy()


def _content(part):
    if isinstance(part, np.ndarray):
        return {"type": "audio", "audio": part.astype(np.float32) / 2**15}
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part}
