"""Run `verify`'s comparisons on real ranks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from vllm_ascend_vit.checking.comparison import Comparison
from vllm_ascend_vit.checking.mrope import compare_mrope
from vllm_ascend_vit.checking.pictures import awkward_pictures
from vllm_ascend_vit.checking.tower import TowerCheck
from vllm_ascend_vit.hosts.transformers.checkpoint import Model, load_config
from vllm_ascend_vit.media import load_media, load_processors
from vllm_ascend_vit.planning.plan import Grid
from vllm_ascend_vit.planning.shape import TowerShape
from vllm_ascend_vit.ranks import Rank, RankPool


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
    shape = TowerShape.from_config(load_config(model).vision_config)
    if absent := [file for file in files if not file.exists()]:
        raise FileNotFoundError(f"{absent[0]}: no such file")
    comparisons: list[Comparison] = []
    with RankPool(ranks, device) as pool:
        on_each_rank = zip(*pool.run(compare_mrope, model, dtype), strict=True)
        mropes = [max(each, key=lambda one: one.departure is not None) for each in on_each_rank]
        kernels = pool.run(_load, model, dtype)[0]
        for subject, pixels, grids in _batches(model, shape, files):
            report(f"Running transformers on {subject}")
            pool.run(_prepare, pixels, grids)
            report(f"Running our tower on {subject}")
            comparisons += pool.run(_compare, subject)[0]
    return Verification(kernels, comparisons + mropes)


def _batches(model: Model, shape: TowerShape, files: Sequence[Path]) -> Iterator[tuple[str, Tensor, list[Grid]]]:
    """One file at a time, so that memory doesn't grow with their number."""
    if not files:
        yield "built-in pictures", *awkward_pictures(shape)
        return
    processors = load_processors(model)
    for file in files:
        media = load_media(file, processors)
        yield str(file), media.pixel_values, [media.grid]


# What a rank keeps between steps.
_kept: dict[str, TowerCheck] = {}


def _load(rank: Rank, model: Model, dtype: torch.dtype) -> dict[str, str]:
    _kept["check"] = TowerCheck(rank, model, dtype)
    return _kept["check"].kernels


def _prepare(rank: Rank, pixels: Tensor, grids: list[Grid]) -> None:
    _kept["check"].prepare(pixels, grids)


def _compare(rank: Rank, subject: str) -> list[Comparison]:
    return _kept["check"].compare(subject)
