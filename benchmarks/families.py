"""First token through `vllm serve -tp 2` for the other families: a real-sized tower on a tiny language model."""

from contextlib import ExitStack
from enum import Enum
from functools import partial
from tempfile import TemporaryDirectory

import typer

from benchmarks.served import about_a_picture, about_a_sound, compare
from tests.support.families import family_checkpoint
from vllm_ascend_vit.cli.options import results, shape_of
from vllm_ascend_vit.models import kind_of
from vllm_ascend_vit.planning.shape import AudioShape
from vllm_ascend_vit.tools.server import STOCK, serve


class Model(str, Enum):
    qwen3_5 = "qwen3.5-0.8b"
    qwen2_5_vl = "qwen2.5-vl-7b"
    qwen3_omni_moe = "qwen3-omni-30b-a3b"
    qwen3_asr = "qwen3-asr-0.6b"


PICTURES = {f"{w}x{h}": partial(about_a_picture, width=w, height=h) for w, h in [(448, 448), (1920, 1080)]}
SOUNDS = {f"{seconds} s of sound": partial(about_a_sound, seconds=seconds) for seconds in [5, 300]}


def main(model: Model = Model.qwen3_5, audio: bool = False, depth: int | None = None, rounds: int = 3) -> None:
    shape = shape_of(model.value, audio)
    shape = shape.cut_to(depth or shape.depth)
    audio = isinstance(shape, AudioShape)
    tower = kind_of(shape).config_fields(shape)
    del tower["output_dim" if audio else "out_hidden_size"]  # it stays the tiny language model's
    work = SOUNDS if audio else PICTURES
    arguments = ["--dtype", "bfloat16", "--skip-mm-profiling", "--limit-mm-per-prompt", '{"video": 0}']
    arguments += ["--max-num-batched-tokens", "4096"]
    with TemporaryDirectory() as folder, ExitStack() as stack:
        family_checkpoint(folder, model.name, max_pixels=1932 * 1092, **{"audio" if audio else "vision": tower})
        start = partial(serve, folder, tp=2, args=arguments, timeout=1200)
        servers = stack.enter_context(start(env=STOCK)), stack.enter_context(start())
        for server in servers:
            next(iter(work.values()))(server)
        results.print(f"{model.value}, {shape.depth} blocks", compare(*servers, work, rounds))


if __name__ == "__main__":
    typer.run(main)
