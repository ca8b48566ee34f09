"""First token and text-only decoding through `vllm serve -tp 2`, with Qwen3-VL-2B's shapes and random weights."""

from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import numpy as np
import typer
from PIL import Image
from rich.table import Table

from tests.support.checkpoints import make_config, make_processor
from tests.support.server import STOCK, Server, chat_request, serve
from vllm_ascend_vit.cli.options import duration, number_columns, results
from vllm_ascend_vit.hosts.transformers.random_tower import tower_config
from vllm_ascend_vit.measuring.harness import take_turns
from vllm_ascend_vit.planning.models import BUILT_IN_SHAPES

TEXT = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "vocab_size": 151936,
}
DECODED_TOKENS = 32
_seeds = count()


def write_model(folder: Path) -> None:
    """No weights: vLLM's dummy loader draws them."""
    processor = make_processor(max_pixels=1920 * 1088)
    vision = tower_config(BUILT_IN_SHAPES["qwen3-vl-2b"]).to_dict()
    config = make_config(processor.tokenizer, text=TEXT, vision=vision)
    config.architectures = ["Qwen3VLForConditionalGeneration"]
    for part in (config, processor, processor.image_processor, processor.video_processor):
        part.save_pretrained(folder)


def seconds_for(server: Server, request: dict[str, Any]) -> float:
    start = perf_counter()
    server.post("/v1/chat/completions", **request)
    return perf_counter() - start


def first_token(server: Server, width: int, height: int) -> float:
    """A new picture each time, so that no cache answers."""
    noise = np.random.default_rng(next(_seeds)).integers(256, size=(27, 48, 3), dtype=np.uint8)
    return seconds_for(
        server, chat_request(Image.fromarray(noise).resize((width, height)), "What is this?", max_tokens=1)
    )


def text_only(server: Server) -> float:
    return seconds_for(server, chat_request(f"{next(_seeds)} is", max_tokens=DECODED_TOKENS, ignore_eos=True))


def main(rounds: int = 3, compiled: bool = False) -> None:
    arguments = ["--load-format", "dummy", "--dtype", "bfloat16", "--skip-mm-profiling"]
    arguments += ["--limit-mm-per-prompt", '{"image": 1, "video": 0}', "--max-num-batched-tokens", "2304"]
    with TemporaryDirectory() as folder, ExitStack() as stack:
        write_model(Path(folder))
        start = partial(serve, folder, tp=2, compiled=compiled, args=arguments, timeout=1200)
        # Stock runs in its default `weights` mode; `data` mode would leave one image to one core.
        servers = {"stock": stack.enter_context(start(env=STOCK)), "ours": stack.enter_context(start())}
        table = Table("", *number_columns("stock", "spread", "ours", "spread", "stock / ours"), box=None)
        work = {
            f"{DECODED_TOKENS} tokens, text only": text_only,
            "first token, 448x448": partial(first_token, width=448, height=448),
            "first token, 1920x1080": partial(first_token, width=1920, height=1080),
        }
        for server in servers.values():
            first_token(server, 128, 128)
            text_only(server)
        for name, request in work.items():
            stock, ours = take_turns(
                {side: partial(request, server) for side, server in servers.items()}, rounds
            ).values()
            cells = [cell for side in (stock, ours) for cell in (duration(side.median), f"{side.spread:.0%}")]
            table.add_row(name, *cells, f"{stock.median / ours.median:.2f}x")
    results.print(table)


if __name__ == "__main__":
    typer.run(main)
