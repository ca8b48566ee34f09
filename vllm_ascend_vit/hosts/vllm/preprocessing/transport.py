"""Compact patches as a field of vLLM's messages, and in shared memory from its engine to its workers.

Until the engine schedules an item it is an ordinary tensor, which vLLM's caches count, keep and drop. Only as the
engine pickles it for the workers is it written to a file in memory. That file has no name, so nothing can outlive the
processes: each worker maps it through the engine's descriptor, and adds a byte to its end to say so.
"""

import copyreg
import ctypes
import os
import pickle
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from math import prod
from pathlib import Path
from threading import Lock
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor
from vllm.multimodal.inputs import MultiModalFieldElem

from vllm_ascend_vit.media.compact import Normalisation, Patches

PATCH_KEYS = {"image": "image_patches", "video": "video_patches"}

_MARK = int.from_bytes(b"ViT1", "big")
_LEAST_SHARED_BYTES = 2**20
_MOST_UNREAD_BYTES = 2**31

_unread: dict[BinaryIO, int] = {}
"""Each file, and its size once every worker has it."""
_unread_lock = Lock()


def pack(item: Patches, readers: int) -> list[Any]:
    """vLLM carries tensors, numbers and lists. `readers` workers can share memory with the engine; 0 if any can't."""
    return [_MARK, item.pixels, readers, list(item.order), item.steps, list(map(list, item.normalisation or ()))]


def unpack(data: Sequence[Any]) -> Patches:
    _, pixels, _, order, steps, normalisation = data
    pixels = pixels if isinstance(pixels, Tensor) else torch.from_numpy(pixels)
    return Patches(pixels, order, steps, Normalisation(*map(tuple, normalisation)) if normalisation else None)


def local_readers(vllm_config: Any) -> int:
    parallel = vllm_config.parallel_config
    on_one_machine = parallel.distributed_executor_backend == "mp" and parallel.nnodes_within_dp == 1
    return parallel.world_size if on_one_machine and _a_child_can_open_our_files() else 0


def _a_child_can_open_our_files() -> bool:
    """A sandbox may forbid it, and so does Linux for a process that has gained privileges."""
    with suppress(OSError, AttributeError), _file_in_memory() as file:
        subprocess.run(["sh", "-c", 'printf . >> "$0"', _path_to(file)], stderr=subprocess.DEVNULL)
        return os.fstat(file.fileno()).st_size == 1
    return False


def install() -> None:
    copyreg.pickle(MultiModalFieldElem, _reduce)


def _reduce(field: Any) -> Any:
    match field.data:
        case [int(mark), Tensor() as pixels, int(readers), *rest] if mark == _MARK:
            return _rebuild, (replace(field, data=None), _Parcel(pixels, readers), [readers, *rest])
    return object.__reduce_ex__(field, pickle.HIGHEST_PROTOCOL)


def _rebuild(field: Any, pixels: "np.ndarray | _Parcel", rest: list[Any]) -> Any:
    """A worker gets an array, which vLLM does not move to the device. A copy, never pickled, keeps the tensor."""
    return replace(field, data=[_MARK, pixels.pixels if isinstance(pixels, _Parcel) else pixels, *rest])


class _Parcel:
    def __init__(self, pixels: Tensor, readers: int) -> None:
        self.pixels, self._readers = pixels, readers

    def __deepcopy__(self, _: Any) -> "_Parcel":
        return _Parcel(self.pixels.clone(), self._readers)

    def __reduce__(self) -> tuple[Any, ...]:
        pixels = self.pixels.contiguous().numpy()
        if self._readers and pixels.nbytes >= _LEAST_SHARED_BYTES:
            with suppress(OSError), _unread_lock:
                return _map, (_share(pixels, self._readers), pixels.shape)
        return np.array, (pixels,)  # a copy: some releases unpickle from a buffer that they use again


def _share(pixels: np.ndarray, readers: int) -> str:
    for file, size in list(_unread.items()):
        if os.fstat(file.fileno()).st_size >= size:
            file.close()
            del _unread[file]
    if sum(_unread.values()) > _MOST_UNREAD_BYTES:
        raise OSError("the workers are behind")
    file = _file_in_memory()
    file.write(pixels.data)
    file.flush()
    _unread[file] = pixels.nbytes + readers
    return _path_to(file)


def _file_in_memory() -> BinaryIO:
    # Some builds of Python have no os.memfd_create.
    descriptor = ctypes.CDLL(None).memfd_create(b"vllm-ascend-vit", 1)  # MFD_CLOEXEC
    if descriptor < 0:
        raise OSError("memfd_create failed")
    return os.fdopen(descriptor, "wb")


def _path_to(file: BinaryIO) -> str:
    return f"{Path('/proc/self').resolve()}/fd/{file.fileno()}"


def _map(path: str, shape: tuple[int, ...]) -> np.ndarray:
    pixels = torch.from_file(path, size=prod(shape), dtype=torch.uint8, device="cpu").numpy().reshape(shape)
    with Path(path).open("ab") as file:
        file.write(b"\0")
    return pixels
