"""Options that several commands take."""

import re
from enum import Enum
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from rich.table import Column
from typer import Option

from vllm_ascend_vit.planning.plan import Grid
from vllm_ascend_vit.planning.shape import BUILT_IN_SHAPES, TowerShape

if TYPE_CHECKING:
    import torch

MAX_FRAMES = 100_000
MAX_SIDE = 32_768

# No markup: file and model names are the user's text.
results = Console(markup=False, highlight=False, emoji=False)
progress = Console(markup=False, highlight=False, emoji=False, stderr=True)


class Dtype(str, Enum):
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"

    @property
    def torch(self) -> "torch.dtype":
        import torch

        return getattr(torch, self.value)


ShapeOption = Annotated[str, Option("--model", help=f"A folder, a hub name, or one of {', '.join(BUILT_IN_SHAPES)}.")]
ImagesOption = Annotated[
    list[str] | None, Option("--image", metavar="[COUNTx]WIDTHxHEIGHT", help="Size in pixels. May be repeated.")
]
VideosOption = Annotated[
    list[str] | None, Option("--video", metavar="FRAMESxWIDTHxHEIGHT", help="Sampled frames and size. May be repeated.")
]
RanksOption = Annotated[int, Option("--ranks", min=1, max=1024, help="How many ranks share the work.")]
DeviceOption = Annotated[str | None, Option("--device", help="npu, cuda, xpu or cpu. By default, the best here.")]
DtypeOption = Annotated[Dtype, Option("--dtype")]
JsonOption = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def shape_of(model: str) -> TowerShape:
    if model.lower() in BUILT_IN_SHAPES:
        return BUILT_IN_SHAPES[model.lower()]
    from vllm_ascend_vit.hosts.transformers.checkpoint import load_config

    return TowerShape.from_config(load_config(model).vision_config)


def grids_of(images: list[str] | None, videos: list[str] | None, shape: TowerShape) -> list[Grid]:
    """Sides are rounded to whole tokens, as the processor does. With no sizes at all, one 1080p image."""
    grids: list[Grid] = []
    for text in images or ([] if videos else ["1920x1080"]):
        count, height, width = _parse(text, shape, "--image", r"(?:(\d+)x)?", "WIDTHxHEIGHT or COUNTxWIDTHxHEIGHT")
        grids += [(1, height, width)] * count
    for text in videos or []:
        count, height, width = _parse(text, shape, "--video", r"(\d+)x", "FRAMESxWIDTHxHEIGHT")
        grids.append((-(-count // shape.temporal_patch_size), height, width))
    return grids


def _parse(text: str, shape: TowerShape, option: str, count_pattern: str, form: str) -> tuple[int, int, int]:
    match = re.fullmatch(count_pattern + r"(\d+)x(\d+)", text.strip().lower().replace("\N{MULTIPLICATION SIGN}", "x"))
    if not match:
        raise ValueError(f"{option} {text} is not of the form {form}")
    count, width, height = map(int, match.groups("1"))
    if not (1 <= count <= MAX_FRAMES and 1 <= width <= MAX_SIDE and 1 <= height <= MAX_SIDE):
        raise ValueError(f"{option} {text}: sides must be 1 to {MAX_SIDE} pixels, and counts 1 to {MAX_FRAMES}")
    token = shape.patch_size * shape.merge_size
    height, width = (max(1, round(side / token)) * shape.merge_size for side in (height, width))
    return count, height, width


def number_columns(*headers: str) -> list[Column]:
    return [Column(header, justify="right") for header in headers]


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.1f} ms"
