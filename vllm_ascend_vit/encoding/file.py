"""The embeddings file: safetensors, with one tensor for each input and the grids in the metadata."""

import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from secrets import token_hex
from typing import Any, BinaryIO, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vllm_ascend_vit.planning.plan import Grid

VERSION = 1
_VERSION_KEY = "vllm_ascend_vit_embeddings"
_METADATA = "__metadata__"
_DTYPES = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32"}
_MAX_HEADER_BYTES = 100_000_000  # safetensors reads no longer one
_LENGTH_BYTES = 8


class Encoded(NamedTuple):
    embeddings: Tensor
    """[tokens, out_hidden * (1 + deepstack levels)]"""
    grid_thw: Tensor
    """[3]"""
    sampled_fps: float | None
    """None for an image."""


class EmbeddingsFile(Mapping[str, Encoded]):
    """What `encode` wrote, by the inputs' names and in their order. A tensor is read when it is asked for."""

    def __init__(self, path: str | PathLike[str]) -> None:
        try:
            self._tensors = safe_open(path, framework="pt")
        except SafetensorError as error:
            raise ValueError(f"{path} is truncated or not a safetensors file: {error}") from None
        metadata = self._tensors.metadata() or {}
        if _VERSION_KEY not in metadata:
            raise ValueError(f"{path} was not written by `vllm-ascend-vit encode`")
        if metadata[_VERSION_KEY] != str(VERSION):
            raise ValueError(f"{path} has version {metadata[_VERSION_KEY]} of the format; upgrade vllm-ascend-vit")
        self.model: str = metadata["model"]
        self._grids: dict[str, list[int]] = json.loads(metadata["grid_thw"])
        self._rates: dict[str, float] = json.loads(metadata["sampled_fps"])

    def __getitem__(self, name: str) -> Encoded:
        grid = torch.tensor(self._grids[name])
        return Encoded(self._tensors.get_tensor(name), grid, self._rates.get(name))

    def __iter__(self) -> Iterator[str]:
        return iter(self._grids)

    def __len__(self) -> int:
        return len(self._grids)


class _Entry(NamedTuple):
    dtype: str
    shape: Sequence[int]
    offsets: tuple[int, int]
    grid: Grid
    sampled_fps: float | None


class Writer:
    """Appends tensors as they come, behind room for the header. safetensors' own writer needs them all in memory."""

    def __init__(self, file: BinaryIO, names: Sequence[str], model: str) -> None:
        self._file, self._model = file, model
        self._entries: dict[str, _Entry] = {}
        self._start = _LENGTH_BYTES + header_room(names, model)
        file.seek(self._start)

    def add(self, name: str, embeddings: Tensor, grid: Grid, sampled_fps: float | None) -> None:
        begin = self._file.tell() - self._start
        self._file.write(embeddings.cpu().contiguous().view(torch.uint8).numpy().data)
        offsets = begin, begin + embeddings.nbytes
        self._entries[name] = _Entry(_DTYPES[embeddings.dtype], embeddings.shape, offsets, grid, sampled_fps)

    def finish(self) -> None:
        """Until this is called, nothing can open the file."""
        room = self._start - _LENGTH_BYTES
        self._file.seek(0)
        self._file.write(room.to_bytes(_LENGTH_BYTES, "little") + _header(self._entries, self._model).ljust(room))
        self._file.flush()
        os.fsync(self._file.fileno())


def header_room(names: Sequence[str], model: str) -> int:
    """The most bytes that a header can take. Raises for names that no header can hold."""
    for name in names:
        if name == _METADATA:
            raise ValueError(f"{name} is a name that safetensors reserves; write ./{name}")
        if name.encode(errors="replace").decode() != name:
            raise ValueError(f"{name!a}: the name is not UTF-8, so it cannot be a key; rename the file")
    big = 10**9
    longest = _Entry("BF16", (big, big), (big**2, big**2), (big, big, big), sys.float_info.max)
    room = len(_header(dict.fromkeys(names, longest), model))
    room += -room % 8  # aligns the tensors
    if room > _MAX_HEADER_BYTES:
        raise ValueError(f"{len(names):,} names do not fit in one safetensors header; encode fewer files at a time")
    return room


def _header(entries: dict[str, _Entry], model: str) -> bytes:
    metadata = {
        "format": "pt",
        _VERSION_KEY: str(VERSION),
        "model": model,
        "grid_thw": _json({name: entry.grid for name, entry in entries.items()}),
        "sampled_fps": _json({name: entry.sampled_fps for name, entry in entries.items() if entry.sampled_fps}),
    }
    tensors = {
        name: {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": entry.offsets}
        for name, entry in entries.items()
    }
    return _json({_METADATA: metadata} | tensors).encode(errors="replace")


def _json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


@contextmanager
def writing(draft: Path) -> Iterator[BinaryIO]:
    """Open a draft. The system's own error for a full disk names no file."""
    try:
        with draft.open("r+b") as file:
            yield file
    except OSError as error:
        raise OSError(f"cannot write {draft.with_suffix('').with_suffix('')}: {error.strerror or error}") from None


@contextmanager
def replacing(out: Path) -> Iterator[Path]:
    """An empty file that becomes `out` if the block succeeds, and is removed if not."""
    target = out.resolve()
    draft = target.with_name(f"{target.name}.{token_hex(4)}.partial")
    try:
        try:
            draft.touch(exist_ok=False)
        except OSError as error:
            raise OSError(f"cannot write {out}: {error.strerror}") from None
        yield draft
        draft.replace(target)
    finally:
        if draft.exists():
            draft.unlink()


def require_replaceable(out: Path) -> None:
    """Only an earlier result is: that protects the inputs, the checkpoint, and the victim of `--out *.jpg`."""
    if not out.exists():
        return
    if not out.is_file():
        raise ValueError(f"--out {out} is a folder or a device; name a file")
    if out.stat().st_size:
        try:
            EmbeddingsFile(out)
        except ValueError:
            raise ValueError(f"--out {out} exists and is not an embeddings file, so it will not be replaced") from None
