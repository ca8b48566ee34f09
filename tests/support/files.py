import torch

from vllm_ascend_vit.media.files import load_media


def read_media(path, processors):
    """`pixel_values` and `grid_thw`, as transformers' processors give them."""
    media = load_media(path, processors)
    return media.pixel_values, torch.tensor([media.grid])
