"""What each rank does for `encode`. All of them read every file, and rank 0 writes."""

import logging
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_ascend_vit import __version__
from vllm_ascend_vit.encoding.batches import batched, read_ahead
from vllm_ascend_vit.encoding.file import Writer, writing
from vllm_ascend_vit.hosts.transformers import VisionTower
from vllm_ascend_vit.hosts.transformers.checkpoint import load_tower
from vllm_ascend_vit.hosts.transformers.processors import load_processors
from vllm_ascend_vit.media.compact import PatchBatch, Patches
from vllm_ascend_vit.media.decoding import naming
from vllm_ascend_vit.media.files import check_media, load_media
from vllm_ascend_vit.media.patches import Processors
from vllm_ascend_vit.planning.plan import Grid
from vllm_ascend_vit.settings import settings
from vllm_ascend_vit.tools.ranks import Rank
from vllm_ascend_vit.tower.agreement import require_agreement


class _File(NamedTuple):
    name: str
    checksum: int
    patches: Patches
    grid: Grid
    sampled_fps: float | None


def encode_files(rank: Rank, names: list[str], model: str, dtype: torch.dtype, draft: Path | None) -> None:
    """Fill `draft`, which only rank 0 needs. That rank reports each file's tokens once they are written."""
    if settings().log_plans:
        logging.basicConfig(format="%(message)s")
        logging.getLogger("vllm_ascend_vit").setLevel(logging.INFO)
    processors = load_processors(model)
    _agree(rank, _job_facts(names, dtype) | processors.rules())
    for name in names:  # so that a wrong file at the end does not cost the whole run
        check_media(Path(name))

    results = _encode(rank, _load_tower(rank, model, dtype), processors, names)
    if rank.index > 0 or draft is None:
        for _ in results:
            pass
        return
    with writing(draft) as output:
        writer = Writer(output, names, model)
        for file, embeddings in results:
            if not embeddings.isfinite().all():
                raise ValueError(f"{file.name}: its embeddings are not finite in {dtype}; try a wider --dtype")
            writer.add(file.name, embeddings, file.grid, file.sampled_fps)
            rank.report(len(embeddings))
        writer.finish()


def _encode(rank: Rank, tower: VisionTower, processors: Processors, names: list[str]) -> Iterator[tuple[_File, Tensor]]:
    files = read_ahead(partial(_read, processors), names)
    for batch in batched(files, _patches, rank.count * settings().patch_budget):
        _agree(rank, {f"the checksum of {file.name}": file.checksum for file in batch})
        embeddings = tower.adapter(PatchBatch([file.patches for file in batch]), [file.grid for file in batch])
        tokens = [_patches(file) // tower.shape.merge_unit for file in batch]
        yield from zip(batch, embeddings.split(tokens), strict=True)


def _read(processors: Processors, name: str) -> _File:
    media = load_media(Path(name), processors)
    frames = media.pixel_values.unflatten(0, (media.grid[0], -1))[:, :, None, None]
    with naming(Path(name)), Path(name).open("rb") as file:
        checksum = _checksum(iter(partial(file.read, 2**20), b""))
    return _File(name, checksum, Patches.without_repeats(frames, steps=1), media.grid, media.sampled_fps)


def _patches(file: _File) -> int:
    return prod(file.grid)


def _load_tower(rank: Rank, model: str, dtype: torch.dtype) -> VisionTower:
    visual = load_tower(model, dtype, rank.device)
    if rank.count > 1:  # machines may keep the model under different names, or different models under one
        weights = (weight.cpu().view(torch.uint8).numpy() for weight in visual.parameters())
        _agree(rank, {"the checksum of the weights": _checksum(weights)})
    tower = VisionTower(visual, rank.group)
    tower.adapter.runner.compares_values = False  # the files are compared; two kinds of CPU may round a resize apart
    return tower


def _job_facts(names: list[str], dtype: torch.dtype) -> dict[str, Any]:
    """The tower compares the settings that it alone reads. The budget also decides the batches."""
    return {
        "the version of vllm-ascend-vit": __version__,
        "--dtype": dtype,
        "the patch budget": settings().patch_budget,
        "the number of files": len(names),
        **{f"file {number}": name for number, name in enumerate(names, 1)},
    }


def _agree(rank: Rank, facts: dict[str, Any]) -> None:
    require_agreement(facts, rank.group, rank.device)


def _checksum(blocks: Iterable[Any]) -> int:
    checksum = 0
    for block in blocks:
        checksum = zlib.crc32(block, checksum)
    return checksum
