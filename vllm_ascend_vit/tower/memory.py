"""An upper bound on the device memory of any plan."""

from vllm_ascend_vit.devices import device_for
from vllm_ascend_vit.planning.heads import window_heads
from vllm_ascend_vit.planning.shape import AudioShape
from vllm_ascend_vit.tower.forward import Setup


def peak_bytes(setup: Setup, rank_patches: int) -> int:
    """What a pass may need beyond its input and result, when no rank holds more than `rank_patches`."""
    shape, ranks, item_size = setup.cost.shape, setup.cost.ranks, setup.cost.item_size
    padding = (setup.kernels["attention"].padded_head_size or 0) / shape.head_size
    windows = ranks * window_heads(shape.heads, ranks) * shape.head_size * (ranks > 1)

    # All in values a patch. A rank can hold whole frames and attend for a full pass of shared ones at once.
    tokens = shape.embedding_size / shape.merge_unit
    stream = 3 * shape.width
    buffers = max(3 * max(padding, 1) * shape.width, 4 * windows) + (4 + 3 * padding) * windows
    if setup.cost.may_pad:  # messages as large as the largest shard's, and a copy of what arrives without its gaps
        buffers += min(3 * max(padding, 1) * shape.width, 4 * windows) + 4 * windows
    if shape.window_blocks:
        buffers += (1 + 3 * max(padding, 1)) * shape.width
    # The largest of what comes and goes. References work in fp32, and a vendor's kernel may copy its inputs.
    passing = max(
        shape.patch_values * (1 + 8 / item_size),
        (2 + 2 * shape.gated_mlp) * shape.mlp_size + 2 * shape.width,
        shape.width * (4 + 24 / item_size),
        4 * max(padding, 1) * max(windows, shape.width),
    )
    indices = 4 * shape.head_size + 8 * shape.heads + 64
    each = indices + item_size * (tokens + max(stream + buffers + passing, ranks * tokens))
    return int(rank_patches * each) + item_size * _convolution_values(setup)


def _convolution_values(setup: Setup) -> int:
    """A tile of chunks between the convolutions, and their weights, both twice over for a change of layout."""
    shape = setup.cost.shape
    if not isinstance(shape, AudioShape):
        return 0
    tile = device_for(setup.device).chunk_tile
    return 2 * tile * sum(shape.chunk_areas) * shape.channels + 2 * shape.embed_weights
