"""From a request's first byte to the tower's call, through `vllm serve -tp 2`, with Qwen3-VL's pixel limits."""

import json
import os
import shlex
import sys
from base64 import b64encode
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory
from time import monotonic, sleep
from typing import Annotated

import numpy as np
import psutil
import typer
from rich.table import Table

from benchmarks.request_media import film, page, photo
from benchmarks.served import SPIN_SECONDS, seeds
from tests.support.checkpoints import make_config, make_processor
from vllm_ascend_vit.cli.options import duration, number_columns, results
from vllm_ascend_vit.tools.chat import chat_request
from vllm_ascend_vit.tools.measuring.harness import take_turns
from vllm_ascend_vit.tools.server import STOCK, Server, serve

Files = Callable[[np.random.Generator], list[bytes]]

MAIN: dict[str, Files] = {
    "1080p JPEG": lambda rng: [photo(rng, 1920, 1080)],
    "1440p PNG": lambda rng: [photo(rng, 2560, 1440, "png")],
    "12 MP JPEG": lambda rng: [photo(rng, 4032, 3024)],
    "six pages": lambda rng: [page(rng) for _ in range(6)],
    "8 s of 720p": lambda rng: [film(rng, 1280, 720, 8)],
}
SMALL: dict[str, Files] = {"224x224 JPEG": lambda rng: [photo(rng, 224, 224)], "text only": lambda _: []}
UNTUNED: dict[str, Files] = {
    "1170x2532 screenshot": lambda rng: [page(rng, 1170, 2532)],
    "1500x1000 WebP": lambda rng: [photo(rng, 1500, 1000, "webp")],
    "24 MP JPEG": lambda rng: [photo(rng, 6000, 4000)],
    "sixteen 640x480 JPEGs": lambda rng: [photo(rng, 640, 480) for _ in range(16)],
    "20 s of 1080p": lambda rng: [film(rng, 1920, 1080, 20)],
    "6 s of 480p VP9": lambda rng: [film(rng, 854, 480, 6, "libvpx-vp9")],
}
AT_ONCE, IN_A_BURST = 16, 64


def write_model(folder: Path) -> None:
    processor = make_processor()
    processor.image_processor.size = {"shortest_edge": 2**16, "longest_edge": 2**24}
    processor.video_processor.size = {"shortest_edge": 2**12, "longest_edge": 3 * 2**23}
    text = {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 2**15}
    config = make_config(processor.tokenizer, text=text, vision={"depth": 1, "deepstack_visual_indexes": [0]})
    config.architectures = ["Qwen3VLForConditionalGeneration"]
    for part in (config, processor, processor.image_processor, processor.video_processor):
        part.save_pretrained(folder)


def body_for(files: list[bytes]) -> bytes:
    """No cache may answer. vLLM hashes a picture's file, so that gets new bytes at its end, which no decoder reads."""
    seed = next(seeds)
    request = chat_request(f"{seed}: what is this?", max_tokens=1)
    for data in files:
        kind, media_type = ("video_url", "video/mp4") if data[4:8] == b"ftyp" else ("image_url", "image/any")
        unique = data + b"\0\0\0\x10free" + seed.to_bytes(8, "big")
        url = f"data:{media_type};base64,{b64encode(unique).decode()}"
        request["messages"][0]["content"].append({"type": kind, kind: {"url": url}})
    return json.dumps(request).encode()


def send(server: Server, body: bytes) -> None:
    connection = HTTPConnection(server.url.removeprefix("http://"))
    connection.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json"})
    with connection.getresponse() as reply:
        if reply.status != 200:
            raise RuntimeError(f"{reply.read()[:500]!r}\n{server.log[-5000:]}")


def seconds_to_tower(server: Server, files: list[bytes]) -> float:
    body = body_for(files)
    server.post("/reset_mm_cache")  # vLLM 0.23 hashes a video's pixels
    server.post("/reset_encoder_cache")
    server.post("/collective_rpc", method="first_call")
    sleep(SPIN_SECONDS)
    start = monotonic()
    send(server, body)
    return max(map(float, server.post("/collective_rpc", method="first_call")["results"])) - start


def seconds_a_request(server: Server, files: list[bytes], at_once: int = AT_ONCE) -> float:
    bodies = [body_for(files) for _ in range(IN_A_BURST)]
    server.post("/reset_mm_cache")
    sleep(SPIN_SECONDS)
    start = monotonic()
    with ThreadPoolExecutor(at_once) as clients:
        list(clients.map(partial(send, server), bodies))
    return (monotonic() - start) / IN_A_BURST


def processes_of(server: Server) -> list[psutil.Process]:
    """The front end first."""
    front_end = psutil.Process(server.pid)
    return [front_end, *front_end.children(recursive=True)]


def seconds_of_the_front_end(server: Server, files: list[bytes]) -> float:
    """The engine and the workers poll. Beside accelerators they have cores of their own, so here they give way."""
    for process in processes_of(server):
        for thread in process.threads() if process.name().startswith("VLLM::") else ():
            os.setpriority(os.PRIO_PROCESS, thread.id, 19)
    return seconds_a_request(server, files)


def growth_in_a_burst(server: Server, files: list[bytes]) -> int:
    """The most bytes that all the server's processes gain, with the whole burst sent at once."""

    def held() -> int:
        return sum(process.memory_full_info().pss for process in processes_of(server))

    server.post("/reset_mm_cache")
    before = peak = held()
    with ThreadPoolExecutor(1) as background:
        burst = background.submit(seconds_a_request, server, files, IN_A_BURST)
        while wait([burst], timeout=0.5).not_done:
            peak = max(peak, held())
    burst.result()
    server.post("/reset_mm_cache")
    return peak - before


def main(
    python: Annotated[Path, typer.Option(help="That of the environment to serve in.")] = Path(sys.executable),
    rounds: int = 7,
    rows: Annotated[str, typer.Option(help="Which groups to time.")] = "main,small,untuned,bursts",
    memory: Annotated[bool, typer.Option(help="Measure memory under 12 MP requests, and no times.")] = False,
    flags: Annotated[list[str] | None, typer.Option(help="Adds a stock server with these arguments.")] = None,
) -> None:
    arguments = ["--load-format", "dummy", "--dtype", "bfloat16", "--skip-mm-profiling", "--max-num-seqs", AT_ONCE]
    arguments += ["--max-model-len", 2**15, "--max-num-batched-tokens", 2**15, "--kv-cache-memory-bytes", 2**27]
    arguments += ["--worker-extension-cls", "benchmarks.stopwatch.Stopwatch"]
    env = {"VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": str(Path(__file__).parents[1]), "TORCH_COMPILE_DISABLE": "1"}
    sides = {"ours": ({"VLLM_ASCEND_VIT_ENABLE": "required"}, ""), "stock": (STOCK, "")}
    sides |= {one: (STOCK, one) for one in flags or ()}
    with TemporaryDirectory() as folder, ExitStack() as stack:
        write_model(Path(folder))
        start = partial(serve, folder, python=python.absolute(), tp=2)
        servers = {
            name: stack.enter_context(start(env=env | switch, args=[*arguments, *shlex.split(more)]))
            for name, (switch, more) in sides.items()
        }
        for server in servers.values():
            server.post("/collective_rpc", method="hollow_out")
        if not memory:
            return _compare(servers, rows.split(","), rounds)
        files = MAIN["12 MP JPEG"](np.random.default_rng(0))
        for name, server in servers.items():
            results.print(f"{name}: {growth_in_a_burst(server, files) / 2**30:.1f} GiB more at the peak")


def _rows(group: str) -> list[tuple[str, Callable[[Server, list[bytes]], float], Files]]:
    if group == "bursts":
        return [
            (f"1080p JPEG, {AT_ONCE} at once, each", seconds_a_request, MAIN["1080p JPEG"]),
            ("the same, the front end first", seconds_of_the_front_end, MAIN["1080p JPEG"]),
        ]
    inputs = {"main": MAIN, "small": SMALL, "untuned": UNTUNED}[group]
    return [(name, seconds_to_tower, files) for name, files in inputs.items()]


def _compare(servers: dict[str, Server], groups: list[str], rounds: int) -> None:
    ours, *peers = servers
    headings = [ours, "spread", *(cell for peer in peers for cell in (peer, "spread", "over ours"))]
    table, ratios = Table("", *number_columns(*headings), box=None), {}
    for label, measure, make in (row for group in groups for row in _rows(group)):
        files = make(np.random.default_rng(0))
        calls = {side: partial(measure, server, files) for side, server in servers.items()}
        take_turns(calls, 1)
        timings = take_turns(calls, rounds)
        cells = {side: [duration(one.median), f"{one.spread:.0%}"] for side, one in timings.items()}
        for peer in peers:
            ratios[label, peer] = timings[peer].median / timings[ours].median
            cells[peer].append(f"{ratios[label, peer]:.2f}x")
        table.add_row(label, *(cell for side in servers for cell in cells[side]))
    results.print(table)
    for peer in peers if "main" in groups else ():
        results.print(f"{peer}: geometric mean of the first five {geometric_mean(ratios[n, peer] for n in MAIN):.2f}x")


if __name__ == "__main__":
    typer.run(main)
