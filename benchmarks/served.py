"""Timed requests to servers that take turns on the same cores."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import count
from time import perf_counter, sleep
from typing import Any

import numpy as np
from PIL import Image
from rich.table import Table

from vllm_ascend_vit.cli.options import duration, number_columns
from vllm_ascend_vit.media.sound import SAMPLE_RATE
from vllm_ascend_vit.tools.chat import chat_request
from vllm_ascend_vit.tools.measuring.harness import take_turns
from vllm_ascend_vit.tools.server import Server

# vLLM's workers poll for a second after their last step, on the cores that the other server is about to use.
SPIN_SECONDS = 1.1
seeds = count()  # each request is new, so that no cache answers


def seconds_for(server: Server, request: dict[str, Any], path: str = "/v1/chat/completions") -> float:
    sleep(SPIN_SECONDS)
    start = perf_counter()
    server.post(path, **request)
    return perf_counter() - start


def about_a_picture(server: Server, width: int, height: int) -> float:
    noise = np.random.default_rng(next(seeds)).integers(256, size=(27, 48, 3), dtype=np.uint8)
    picture = Image.fromarray(noise).resize((width, height))
    return seconds_for(server, chat_request(picture, "What is this?", max_tokens=1))


def about_a_sound(server: Server, seconds: int) -> float:
    noise = np.random.default_rng(next(seeds)).integers(-3000, 3000, seconds * SAMPLE_RATE, dtype=np.int16)
    return seconds_for(server, chat_request(noise, "What is this?", max_tokens=1))


def compare(stock: Server, ours: Server, work: Mapping[str, Callable[[Server], float]], rounds: int) -> Table:
    table = Table("", *number_columns("stock", "spread", "ours", "spread", "stock / ours"), box=None)
    for name, request in work.items():
        sides = take_turns({"stock": partial(request, stock), "ours": partial(request, ours)}, rounds)
        cells = [cell for side in sides.values() for cell in (duration(side.median), f"{side.spread:.0%}")]
        table.add_row(name, *cells, f"{sides['stock'].median / sides['ours'].median:.2f}x")
    return table
