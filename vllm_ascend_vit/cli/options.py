"""Options that several commands take."""

import re
from enum import Enum
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from rich.table import Column
from typer import Option

from vllm_ascend_vit.models import BUILT_IN_SHAPES, LANGUAGE_MODELS, shape_from_config
from vllm_ascend_vit.planning.first_token import LanguageModel
from vllm_ascend_vit.planning.plan import Grid
from vllm_ascend_vit.planning.shape import AudioShape, TowerShape, VisionShape

if TYPE_CHECKING:
    import torch

MAX_FRAMES = 100_000
MAX_SIDE = 32_768
MAX_SECONDS = 360_000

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


_BUILT_IN = ", ".join(BUILT_IN_SHAPES)

ShapeOption = Annotated[str, Option("--model", help=f"A folder, a hub name, or one of {_BUILT_IN}.")]
ImagesOption = Annotated[
    list[str] | None, Option("--image", metavar="[COUNTx]WIDTHxHEIGHT", help="Size in pixels. May be repeated.")
]
VideosOption = Annotated[
    list[str] | None, Option("--video", metavar="FRAMESxWIDTHxHEIGHT", help="Sampled frames and size. May be repeated.")
]
AudioOption = Annotated[
    list[str] | None, Option("--audio", metavar="[COUNTx]SECONDS", help="Length of a recording. May be repeated.")
]
RanksOption = Annotated[int, Option("--ranks", min=1, max=1024, help="How many ranks share the work.")]
DeviceOption = Annotated[str | None, Option("--device", help="npu, cuda, xpu or cpu. By default, the best here.")]
DtypeOption = Annotated[Dtype, Option("--dtype")]
JsonOption = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def shape_of(model: str, audio: bool = False) -> TowerShape:
    """The model's audio encoder if that is asked for or is all it has, and otherwise its vision tower."""
    shapes = list(BUILT_IN_SHAPES.get(model.lower(), ()))
    if not shapes:
        from vllm_ascend_vit.hosts.transformers.config import load_config

        shapes = [shape_from_config(config) for config in load_config(model).towers.values()]
    if audio and not isinstance(shapes[-1], AudioShape):
        raise ValueError(f"{model} has no audio encoder, so it takes no --audio")
    return shapes[-1 if audio else 0]


def hidden_size_of(model: str) -> int:
    """Of the language model, which is as wide as a tower's tokens."""
    if model.lower() in BUILT_IN_SHAPES:
        return shape_of(model).out_size
    from vllm_ascend_vit.hosts.transformers.config import hidden_size

    return hidden_size(model)


def language_model_of(model: str) -> LanguageModel:
    if model.lower() in LANGUAGE_MODELS:
        return LANGUAGE_MODELS[model.lower()]
    from vllm_ascend_vit.hosts.transformers.config import load_config

    return LanguageModel.from_config(load_config(model).text)


def batch_of(
    model: str, images: list[str] | None, videos: list[str] | None, audio: list[str] | None
) -> tuple[TowerShape, list[Grid]]:
    if audio and (images or videos):
        raise ValueError("--audio goes to another tower than --image and --video, so give it alone")
    shape = shape_of(model, bool(audio))
    if isinstance(shape, VisionShape):
        return shape, grids_of(images, videos, shape)
    if images or videos:
        raise ValueError(f"{model} has no vision tower, so it takes no --image or --video")
    return shape, [grid for text in audio or ["300"] for grid in _recordings(text)]


def _recordings(text: str) -> list[Grid]:
    match = re.fullmatch(r"(?:(\d+)x)?(\d+(?:\.\d+)?)s?", _plain(text))
    if not match:
        raise ValueError(f"--audio {text} is not of the form SECONDS or COUNTxSECONDS")
    count, seconds = map(float, match.groups("1"))
    if not (1 <= count <= MAX_FRAMES and seconds >= 0.01 and count * seconds <= MAX_SECONDS):
        raise ValueError(f"--audio {text}: give 1 to {MAX_FRAMES} recordings, of 0.01 to {MAX_SECONDS} seconds in all")
    steps = round(seconds * AudioShape.STEPS_PER_SECOND)
    return [(steps, steps)] * int(count)


def _plain(text: str) -> str:
    return text.strip().lower().replace("\N{MULTIPLICATION SIGN}", "x")


def grids_of(images: list[str] | None, videos: list[str] | None, shape: VisionShape) -> list[Grid]:
    """Sides are rounded to whole tokens, as the processor does. With no sizes at all, one 1080p image."""
    grids: list[Grid] = []
    for text in images or ([] if videos else ["1920x1080"]):
        count, height, width = _parse(text, shape, "--image", r"(?:(\d+)x)?", "WIDTHxHEIGHT or COUNTxWIDTHxHEIGHT")
        grids += [(1, height, width)] * count
    for text in videos or []:
        count, height, width = _parse(text, shape, "--video", r"(\d+)x", "FRAMESxWIDTHxHEIGHT")
        grids.append((-(-count // shape.temporal_patch_size), height, width))
    return grids


def _parse(text: str, shape: VisionShape, option: str, count_pattern: str, form: str) -> tuple[int, int, int]:
    match = re.fullmatch(count_pattern + r"(\d+)x(\d+)", _plain(text))
    if not match:
        raise ValueError(f"{option} {text} is not of the form {form}")
    count, width, height = map(int, match.groups("1"))
    if not (1 <= count <= MAX_FRAMES and 1 <= width <= MAX_SIDE and 1 <= height <= MAX_SIDE):
        raise ValueError(f"{option} {text}: sides must be 1 to {MAX_SIDE} pixels, and counts 1 to {MAX_FRAMES}")
    token = shape.patch_size * shape.merge_size
    height, width = (max(1, round(side / token)) * shape.merge_size for side in (height, width))
    return count, height, width


def print_json(data: object) -> None:
    results.print_json(data=data, ensure_ascii=True)  # so that it is JSON in any locale


def number_columns(*headers: str) -> list[Column]:
    return [Column(header, justify="right") for header in headers]


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.1f} ms"
