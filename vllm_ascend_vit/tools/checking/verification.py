"""Run `verify`'s comparisons on real ranks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_vit.hosts.transformers.config import Model, load_config
from vllm_ascend_vit.hosts.transformers.features import log_mel
from vllm_ascend_vit.hosts.transformers.processors import load_processors
from vllm_ascend_vit.media.files import load_media
from vllm_ascend_vit.media.sound import is_only_sound, load_sound
from vllm_ascend_vit.models import shape_from_config
from vllm_ascend_vit.models.family import AUDIO
from vllm_ascend_vit.planning.plan import Grid
from vllm_ascend_vit.planning.shape import AudioShape
from vllm_ascend_vit.tools.checking.comparison import Comparison
from vllm_ascend_vit.tools.checking.mrope import compare_mrope
from vllm_ascend_vit.tools.checking.samples import awkward_pictures, awkward_recordings
from vllm_ascend_vit.tools.checking.tower import TowerCheck
from vllm_ascend_vit.tools.ranks import Rank, RankPool


@dataclass(frozen=True)
class Verification:
    kernels: dict[str, str]
    """For each path of the tower."""
    comparisons: list[Comparison]


def run(
    model: Model,
    files: Sequence[Path],
    ranks: int,
    device: str,
    dtype: torch.dtype,
    report: Callable[[str], object],
) -> Verification:
    """`report` is told what runs next."""
    shapes = {which: shape_from_config(config) for which, config in load_config(model).towers.items()}
    if absent := [file for file in files if not file.exists()]:
        raise FileNotFoundError(f"{absent[0]}: no such file")
    comparisons: list[Comparison] = []
    kernels: dict[str, str] = {}
    with RankPool(ranks, device) as pool:
        on_each_rank = zip(*pool.run(compare_mrope, model, dtype), strict=True)
        mropes = [max(each, key=lambda one: one.departure is not None) for each in on_each_rank]
        for which, shape in shapes.items():
            its_files = [file for file in files if len(shapes) == 1 or is_only_sound(file) == (which == AUDIO)]
            if files and not its_files:
                continue
            kernels |= pool.run(_load, model, which, dtype)[0]
            for subject, values, grids in _batches(model, shape, its_files):
                report(f"Running transformers on {subject}")
                pool.run(_prepare, values, grids)
                report(f"Running our tower on {subject}")
                comparisons += pool.run(_compare, subject)[0]
    return Verification(kernels, comparisons + mropes)


def _batches(model: Model, shape: Any, files: Sequence[Path]) -> Iterator[tuple[str, Tensor, list[Grid]]]:
    """One file at a time, so that memory doesn't grow with their number."""
    if isinstance(shape, AudioShape):
        if not files:
            yield "built-in recordings", *awkward_recordings(shape)
        for file in files:
            features = log_mel(load_sound(file), shape.mel_bins)
            yield str(file), features, [(features.shape[1],) * 2]
    elif not files:
        yield "built-in pictures", *awkward_pictures(shape)
    else:
        processors = load_processors(model)
        for file in files:
            media = load_media(file, processors)
            yield str(file), media.pixel_values, [media.grid]


# What a rank keeps between steps.
_kept: dict[str, TowerCheck] = {}


def _load(rank: Rank, model: Model, which: str, dtype: torch.dtype) -> dict[str, str]:
    _kept["check"] = TowerCheck(rank, model, which, dtype)
    return _kept["check"].kernels


def _prepare(rank: Rank, values: Tensor, grids: list[Grid]) -> None:
    _kept["check"].prepare(values, grids)


def _compare(rank: Rank, subject: str) -> list[Comparison]:
    return _kept["check"].compare(subject)
