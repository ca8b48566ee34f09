"""A seeded mix of good and bad requests, the server's arguments for it, and a client that sends eight at a time."""

import base64
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import httpx
import numpy as np
from PIL import Image

from vllm_ascend_vit.tools.chat import chat_request
from vllm_ascend_vit.tools.server import ServerError

ARGS = ["--dtype", "float32", "--return-tokens-as-token-ids", "--kv-cache-memory-bytes", 2**25]
# The planner would keep pictures this small whole.
SHARE_EVERY_FRAME = {"VLLM_ASCEND_VIT_PLAN": "shared", "VLLM_ASCEND_VIT_LOG_PLANS": "1"}

CLIENTS = 8
PATH = "/v1/chat/completions"
SHARES = {"image": 8, "images": 2, "video": 3, "text": 2, "repeat": 2, "new question": 1, "corrupt": 1, "disconnect": 1}
ASKED = {"max_tokens": 2, "ignore_eos": True, "logprobs": True, "top_logprobs": 5}


class Request(NamedTuple):
    kind: str
    body: dict


class Answer(NamedTuple):
    tokens: list[str]
    logprobs: list[list[float]]  # the best few at each step
    prompt_tokens: int


def mixed_requests(count, seed=0):
    """Every picture is new, but in a "repeat" of a recent request and in a "new question" about its picture."""
    rng = np.random.default_rng(seed)
    kinds = np.resize(np.repeat(list(SHARES), list(SHARES.values())), count - 1)
    requests, seen = [], []
    for index, kind in enumerate(["image", *rng.permutation(kinds).tolist()]):
        question = f"Question {index}?"
        match kind:
            case "image":
                seen.append([_picture(rng, most_tokens=6), question])
                body = chat_request(*seen[-1], **ASKED)
            case "images":
                body = chat_request(_picture(rng), "and", _picture(rng), _picture(rng), question, **ASKED)
            case "video":
                body = chat_request([_noise(rng, 64, 96) for _ in range(rng.choice([4, 6]))], question, **ASKED)
            case "text":
                body = chat_request(question * int(rng.integers(1, 9)), **ASKED)
            case "repeat":
                body = chat_request(*seen[-3:][0], **ASKED)
            case "new question":
                body = chat_request(question, seen[-1][0], **ASKED)
            case "corrupt":
                body = _cut_short(chat_request(_picture(rng), question), keep=rng.choice([0, 20, 2000]))
            case "disconnect":
                body = chat_request(_picture(rng), question, max_tokens=500, ignore_eos=True, stream=True)
        requests.append(Request(kind, body))
    return requests


def _picture(rng, most_tokens=3):
    return _noise(rng, *32 * rng.integers(2, most_tokens + 1, size=2))


def _noise(rng, height, width):
    return Image.fromarray(rng.integers(256, size=(height, width, 3), dtype=np.uint8))


def _cut_short(body, keep):
    image = body["messages"][0]["content"][0]["image_url"]
    header, _, data = image["url"].partition(",")
    image["url"] = f"{header},{base64.b64encode(base64.b64decode(data)[:keep]).decode()}"
    return body


def send(server, requests):
    """For each request its `Answer`, or the status that refused it, or None if we hung up."""
    # vLLM may close a connection after refusing a request on it, so none is used twice.
    limits = httpx.Limits(max_keepalive_connections=0)
    with (
        httpx.Client(base_url=server.url, limits=limits, timeout=120, trust_env=False) as client,
        ThreadPoolExecutor(CLIENTS) as clients,
    ):
        try:
            return list(clients.map(partial(_send, client), range(len(requests)), requests))
        except httpx.TransportError as error:
            # Each request in flight adds a traceback, which buries the cause.
            lines = [line for line in server.log.splitlines() if " ERROR " in line and "(APIServer" not in line]
            raise ServerError("\n".join([f"{error!r}. The engine's errors begin:", *lines[:150]])) from error


def _send(client, index, request):
    if request.kind == "disconnect":
        with client.stream("POST", PATH, json=request.body) as response:
            if index % 2:  # while it decodes; the others hang up while the picture is queued or in the tower
                next(response.iter_lines())
        return None
    response = client.post(PATH, json=request.body)
    if response.is_error:
        return response.status_code
    reply = response.json()
    steps = reply["choices"][0]["logprobs"]["content"]
    logprobs = [sorted(entry["logprob"] for entry in step["top_logprobs"]) for step in steps]
    return Answer([step["token"] for step in steps], logprobs, reply["usage"]["prompt_tokens"])


def same(answer, expected):
    return (
        isinstance(answer, Answer)
        and (answer.tokens, answer.prompt_tokens) == (expected.tokens, expected.prompt_tokens)
        and np.allclose(answer.logprobs, expected.logprobs, rtol=0, atol=1e-4)
    )


def wrong_answers(requests, answers, expected):
    """The valid requests whose answer is not the expected one."""
    return [
        (index, request.kind, answer, wanted)
        for index, (request, answer, wanted) in enumerate(zip(requests, answers, expected, strict=True))
        if request.kind not in ("corrupt", "disconnect") and not same(answer, wanted)
    ]
