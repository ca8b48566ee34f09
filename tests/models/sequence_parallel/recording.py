"""Starts a server, sends it prompts on both sides of the threshold, and records what it answered, ran and sent."""

from collections import Counter
from typing import NamedTuple

import numpy as np
from PIL import Image

from tests.support.environments import serve_on
from vllm_ascend_vit.tools.chat import MODEL_NAME
from vllm_ascend_vit.tools.server import STOCK

THRESHOLD, CHUNK, NEW_TOKENS = 13, 48, 3


class Prompt(NamedTuple):
    content: list
    chunks: tuple[int, ...]  # the tokens in each step of its prefill


def _ids(count, seed=0):
    return np.random.default_rng([count, seed]).integers(200, size=count).tolist()


def _text(*chunks):
    return Prompt(_ids(sum(chunks)), chunks)


# 13 tokens divide by no rank count here, and leave the last of four ranks one token and three rows of padding.
PROMPTS = {
    "just under": _text(THRESHOLD - 1),
    "at the threshold": _text(THRESHOLD),
    "just over": _text(THRESHOLD + 1),
    "one full chunk": _text(CHUNK),
    "a long last chunk": _text(CHUNK, CHUNK, 29),
    "a short last chunk": _text(CHUNK, 5),
}
# The picture's 77 tokens and their deepstack features span two chunks, and the ranks' shards within each.
PICTURE = Image.fromarray(np.random.default_rng(0).integers(256, size=(224, 352, 3), dtype=np.uint8))
PICTURE_PROMPTS = {"a picture": Prompt(["Look:", PICTURE, "What is that?"], (CHUNK, CHUNK, 1))}
# As many one-token prompts as fill a step past the threshold: no step of theirs has a prefill.
DECODING_BATCH = [_ids(1, seed) for seed in range(THRESHOLD + 3)]


class Activity(NamedTuple):
    calls: list[Counter]  # on each rank, by the profiler's name for what was called and the rows that it was given
    bytes_sent: int  # by all ranks

    def rows_given_to(self, operator):
        """How often it ran on each count of rows. All ranks must have done the same."""
        first, *others = [{rows: n for (name, rows), n in calls.items() if name == operator} for calls in self.calls]
        assert all(other == first for other in others)
        return Counter(first)


class Reply(NamedTuple):
    tokens: list[int]  # the prompt's and the new ones
    logprobs: np.ndarray  # of each token but the first
    activity: Activity


class Recording(NamedTuple):
    startup_log: str
    startup_graphs: list[int]  # that each rank has cut into pieces
    replies: dict[str, Reply]
    decoding: Activity


def record(checkpoint, version, tp, mode, prompts, *, stock=False, args=(), model_name=MODEL_NAME):
    """`mode` is eager, inductor (one graph, as vLLM compiles for a CPU) or piecewise (as on an accelerator)."""
    probe = f"tests.models.sequence_parallel.{'piecewise' if mode == 'piecewise' else 'probe'}.Probe"
    args = [*args, "--dtype", "float32", "--max-num-batched-tokens", CHUNK, "--max-num-seqs", len(DECODING_BATCH)]
    args += ["--max-model-len", 256, "--no-enable-prefix-caching"]
    args += ["--skip-mm-profiling", "--worker-extension-cls", probe]
    env = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ASCEND_VIT_SP_MIN_TOKENS": str(THRESHOLD)}
    env |= STOCK if stock else {}
    kind = {"compiled": mode != "eager", "gpu_runner": mode == "piecewise"}
    with serve_on(version, checkpoint, tp=tp, args=args, env=env, **kind) as server:
        startup = server.log, [count for (count,) in _on_ranks(server, "graphs_cut_into_pieces")]
        options = {"model": model_name, "temperature": 0, "ignore_eos": True}
        replies = {name: _ask(server, prompt.content, options) for name, prompt in prompts.items()}
        _on_ranks(server, "start_watching")
        server.post("/v1/completions", prompt=DECODING_BATCH, max_tokens=12, **options)
        return Recording(*startup, replies, _stop_watching(server))


def _on_ranks(server, method):
    return server.post("/collective_rpc", method=method)["results"]


def _stop_watching(server):
    sent, calls = zip(*_on_ranks(server, "stop_watching"), strict=True)
    return Activity([Counter({(name, rows): count for name, rows, count in rank}) for rank in calls], sum(sent))


def _ask(server, content, options):
    options = options | {"max_tokens": NEW_TOKENS, "prompt_logprobs": 0, "return_token_ids": True}
    _on_ranks(server, "start_watching")
    if isinstance(content[0], int):
        (choice,) = server.post("/v1/completions", prompt=content, logprobs=0, **options)["choices"]
        prompt, new_logprobs = choice, choice["logprobs"]["token_logprobs"]
    else:
        prompt = server.chat(*content, logprobs=True, **options)
        (choice,) = prompt["choices"]
        new_logprobs = [step["logprob"] for step in choice["logprobs"]["content"]]
    activity = _stop_watching(server)

    ids = prompt["prompt_token_ids"]
    logprobs = [step[str(token)]["logprob"] for token, step in zip(ids[1:], prompt["prompt_logprobs"][1:], strict=True)]
    return Reply(ids + choice["token_ids"], np.array(logprobs + new_logprobs), activity)
