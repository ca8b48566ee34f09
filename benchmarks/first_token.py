"""First token through `vllm serve -tp 2`, with Qwen3-VL-2B's shapes and random weights."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import typer

from benchmarks.served import about_a_picture, compare
from tests.support.checkpoints import make_config, make_processor
from vllm_ascend_vit.cli.options import results
from vllm_ascend_vit.hosts.transformers.random_tower import tower_config
from vllm_ascend_vit.models import BUILT_IN_SHAPES
from vllm_ascend_vit.tools.server import STOCK, serve

TEXT = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "vocab_size": 151936,
}


def write_model(folder: Path, tower: str = "qwen3-vl-2b", **text: int) -> None:
    """No weights: vLLM's dummy loader draws them. `text` overrides the language model's sizes."""
    processor = make_processor(max_pixels=1920 * 1088)
    vision = tower_config(BUILT_IN_SHAPES[tower][0]).to_dict()
    config = make_config(processor.tokenizer, text=TEXT | text, vision=vision)
    config.architectures = ["Qwen3VLForConditionalGeneration"]
    for part in (config, processor, processor.image_processor, processor.video_processor):
        part.save_pretrained(folder)


def main(rounds: int = 3, compiled: bool = False) -> None:
    arguments = ["--load-format", "dummy", "--dtype", "bfloat16", "--skip-mm-profiling"]
    arguments += ["--limit-mm-per-prompt", '{"image": 1, "video": 0}', "--max-num-batched-tokens", "2304"]
    with TemporaryDirectory() as folder, ExitStack() as stack:
        write_model(Path(folder))
        start = partial(serve, folder, tp=2, compiled=compiled, args=arguments, timeout=1200)
        # Stock runs in its default `weights` mode; `data` mode would leave one image to one core.
        servers = stack.enter_context(start(env=STOCK)), stack.enter_context(start())
        work = {
            "first token, 448x448": partial(about_a_picture, width=448, height=448),
            "first token, 1920x1080": partial(about_a_picture, width=1920, height=1080),
        }
        for server in servers:
            about_a_picture(server, 128, 128)
        results.print(compare(*servers, work, rounds))


if __name__ == "__main__":
    typer.run(main)
