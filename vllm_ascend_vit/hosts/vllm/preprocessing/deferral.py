"""Let transformers' processor do all but touch the pixels, so that its own rules give the sizes, grids and errors."""

from collections.abc import Callable, Collection, Sequence
from copy import copy
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from PIL.Image import Image, Resampling
from torch import Tensor

from vllm_ascend_vit.media.compact import Normalisation, all_bytes
from vllm_ascend_vit.media.cutting import Cut, Picture

PARTS = {"image": "image_processor", "video": "video_processor"}
PIXEL_KEYS = {"image": "pixel_values", "video": "pixel_values_videos"}

_NORMALISING = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")
_KNOWN_OPTIONS = {
    *_NORMALISING,
    *("resample", "patch_size", "temporal_patch_size", "merge_size", "disable_grouping", "return_tensors"),
    # These decide only the size, or have had their effect already.
    *("do_resize", "size", "min_pixels", "max_pixels", "cap_pixels_per_frame", "max_video_tokens"),
    *("fps", "num_frames", "min_frames", "max_frames", "do_convert_rgb", "input_data_format", "data_format"),
}


class Unrecognised(Exception):
    """Why this input must go down vLLM's own path."""


class Pending(Tensor):
    """Has the size of `pixel_values`, for vLLM's limits to count, but its memory is never touched."""

    cuts: list[Cut]
    _QUERIES = frozenset({"__get__", "__len__", "size", "dim", "numel", "is_floating_point", "untyped_storage"})

    @classmethod
    def of(cls, cuts: list[Cut], dtype: torch.dtype) -> "Pending":
        patches = sum(cut.frames * cut.height * cut.width for cut in cuts)
        pending = torch.empty(patches, 3 * cuts[0].steps * cuts[0].side ** 2, dtype=dtype).as_subclass(cls)
        pending.cuts = cuts
        return pending

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func is torch.cat and len(args) == 1 and not kwargs and all(isinstance(one, cls) for one in args[0]):
                return cls.of([cut for one in args[0] for cut in one.cuts], args[0][0].dtype)
            if func is Tensor.to and len(args) == 1 and kwargs.keys() == {"dtype"}:
                return cls.of(args[0].cuts, kwargs["dtype"])
            if func.__name__ in cls._QUERIES and not isinstance(answer := func(*args, **kwargs), Tensor):
                return answer
        raise Unrecognised(f"vLLM calls {func.__name__} on the pixels")


def deferring(processor: Any, trusted: Collection[type]) -> Any:
    """A copy whose parts return `Pending` pixels, if they are of a trusted class."""
    processor = copy(processor)
    for modality, name in PARTS.items():
        stock: Any = getattr(processor, name, None)
        if type(stock) in trusted:
            part = vars(processor)[name] = copy(stock)
            part._preprocess = partial(_preprocess, stock, modality)
            if modality == "image":
                part.process_image = partial(_process_image, stock.process_image)
            else:
                part._prepare_input_videos = partial(_prepare_videos, stock._prepare_input_videos)
            _keep_text_short(processor, modality)
    return processor


def _keep_text_short(processor: Any, modality: str) -> None:
    """vLLM makes this prompt up and drops its tokens: thousands of placeholders would be tokenised for nothing."""
    name = f"replace_{modality}_token"
    if hasattr(processor, name) and not hasattr(processor, "feature_extractor"):  # sound may be woven into a video's
        expand, token = getattr(processor, name), getattr(processor, f"{modality}_token")
        setattr(processor, name, lambda *arguments, **options: expand(*arguments, **options) and token)


def _process_image(stock: Callable[..., Tensor], image: Any, *arguments: Any, **options: Any) -> Image | Tensor:
    is_plain = isinstance(image, Image) and image.mode == "RGB" and "transparency" not in image.info
    if is_plain and not arguments and _as_it_comes(options) and not {*image.size} & {1, 3, 4}:
        image.load()
        return image
    return stock(image, *arguments, **options)


def _prepare_videos(stock: Callable[..., list[Tensor]], videos: Sequence[Any], **options: Any) -> list[Tensor]:
    def is_plain(video: Any) -> bool:
        return isinstance(video, np.ndarray) and video.shape[3:] == (3,) and video.shape[1] > 4

    if _as_it_comes(options) and all(map(is_plain, videos)):
        return [torch.from_numpy(video).permute(0, 3, 1, 2) for video in videos]
    return stock(videos=videos, **options)


def _as_it_comes(options: dict[str, Any]) -> bool:
    """transformers then guesses which axis holds the channels, and may take a side of four or fewer for it."""
    return options.get("input_data_format") is None and options.get("device") in (None, "cpu")


def _preprocess(stock: Any, modality: str, *arguments: Any, **options: Any) -> Any:
    (items,) = arguments or (options.pop(f"{modality}s"),)
    for name, value in options.items():
        if name not in _KNOWN_OPTIONS and value not in (None, False) and (name, value) != ("device", "cpu"):
            raise Unrecognised(f"its option {name} is set")
    if options["resample"] != Resampling.BICUBIC:
        raise Unrecognised("it does not resize bicubically")
    rule = (options[name] for name in _NORMALISING)
    normalisation = _normalisation(stock.__class__, *(tuple(one) if isinstance(one, list) else one for one in rule))

    sources = [_pictures(item) for item in items]
    sizes = [item.size[::-1] if isinstance(item, Image) else item.shape[-2:] for item in items]
    # With no channels, every step has its usual shapes and costs nothing.
    hollow = [
        torch.empty(*([len(pictures)] if modality == "video" else []), 0, *size, dtype=torch.uint8)
        for pictures, size in zip(sources, sizes, strict=True)
    ]
    result = stock._preprocess(
        hollow, **options | dict.fromkeys(("do_convert_rgb", "do_rescale", "do_normalize"), False)
    )

    side, merge, steps = options["patch_size"], options["merge_size"], options["temporal_patch_size"]
    if not options["do_resize"] and any(length % (side * merge) for size in sizes for length in size):
        raise Unrecognised("a side is not whole tokens")
    cuts = [
        Cut(pictures, height, width, side, merge, steps, normalisation)
        for pictures, (_, height, width) in zip(sources, result[f"{modality}_grid_thw"].tolist(), strict=True)
    ]
    result[PIXEL_KEYS[modality]] = Pending.of(cuts, torch.float32 if normalisation else torch.uint8)
    return result


def _pictures(item: Image | Tensor) -> list[Picture]:
    if isinstance(item, Image):
        return [item]
    if item.dtype != torch.uint8 or item.shape[-3] != 3 or not item.is_cpu or not item.numel():
        raise Unrecognised("its pixels are not RGB bytes on the host")
    return list(item.reshape(-1, *item.shape[-3:]).permute(0, 2, 3, 1).numpy())


@lru_cache(maxsize=64)
def _normalisation(kind: Any, rescales: bool, factor: float, normalises: bool, *mean_std: Any) -> Normalisation | None:
    if not rescales and not normalises:
        return None
    if not normalises:
        raise Unrecognised("it rescales and does not normalise")
    mean, std = (torch.tensor(one, dtype=torch.float32).expand(3) * (1 / factor if rescales else 1) for one in mean_std)
    normalisation = Normalisation(tuple(mean.tolist()), tuple(std.tolist()))
    theirs = kind().rescale_and_normalize(all_bytes(3), rescales, factor, normalises, *mean_std)
    if not torch.equal(theirs[0, :, 0], normalisation.table()):
        raise Unrecognised("it normalises in another way")
    return normalisation
