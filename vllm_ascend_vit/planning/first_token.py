"""A first token's stages around the tower: the host's, from measurements, and the prefill, predicted."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vllm_ascend_vit.planning.cost import CostModel
from vllm_ascend_vit.planning.plan import Grid


class HostTimes(NamedTuple):
    """Seconds from a request's first byte to the tower's call, in the rows of `benchmarks/to_tower.py`."""

    text: float
    sixteen_small: float
    full_hd: float
    twelve_megapixels: float
    video: float
    video_pictures: int
    """How many of 1280x704 vLLM takes from that video."""

    def seconds(self, grids: Sequence[Grid], shape: Any) -> float:
        """An image's time follows a line through the nearest two measurements; a video's goes by its pixels."""
        sizes = [0, 640 * 480, 1920 * 1088, 4032 * 3008]
        times = [0, (self.sixteen_small - self.text) / 16, self.full_hd - self.text, self.twelve_megapixels - self.text]
        total = self.text
        for frames, height, width in grids:
            pixels = height * width * shape.patch_size**2
            if frames > 1:
                share = frames * shape.temporal_patch_size * pixels / (self.video_pictures * 1280 * 704)
                total += (self.video - self.text) * share
            else:
                total += float(np.interp(pixels, sizes, times)) * max(pixels / sizes[-1], 1)
        return total


HOST_MACHINE = "two Zen 3 cores"
HOST_TIMES = {
    ("0.23", "ours"): HostTimes(0.010, 0.109, 0.061, 0.218, 0.917, 32),
    ("0.23", "stock"): HostTimes(0.010, 0.804, 0.471, 3.37, 4.28, 32),
    ("0.36", "ours"): HostTimes(0.010, 0.077, 0.047, 0.197, 0.521, 16),
    ("0.36", "stock"): HostTimes(0.010, 0.110, 0.138, 0.842, 1.27, 16),
}


class LanguageModel(NamedTuple):
    depth: int
    width: int
    mlp_size: int
    """Of the experts that one token goes through, together."""
    heads: int
    key_heads: int
    head_size: int = 128
    recurrent_layers: int = 0
    """They are costed as the others, less the attention."""

    @classmethod
    def from_config(cls, config: Any) -> "LanguageModel":
        experts = getattr(config, "num_experts_per_tok", 0) * getattr(config, "moe_intermediate_size", 0)
        return cls(
            config.num_hidden_layers,
            config.hidden_size,
            experts + getattr(config, "shared_expert_intermediate_size", 0) if experts else config.intermediate_size,
            config.num_attention_heads,
            config.num_key_value_heads,
            getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
            (getattr(config, "layer_types", None) or []).count("linear_attention"),
        )

    @property
    def weights_per_token(self) -> int:
        return self.depth * self.width * (2 * (self.heads + self.key_heads) * self.head_size + 3 * self.mlp_size)

    def prefill_seconds(self, tokens: int, cost: CostModel) -> float:
        """In one step, under tensor parallelism: two all-reduces a layer, and the norms on every rank."""
        profile, ranks = cost.profile, cost.ranks
        memory_seconds = cost.item_size / profile.memory_bytes_per_second
        linear = self.weights_per_token * max(2 * tokens / profile.linear_flops, memory_seconds)
        causal_products = 2 * tokens**2 * self.heads * self.head_size
        attention = (self.depth - self.recurrent_layers) * causal_products / profile.attention_flops
        norms = 8 * self.depth * tokens * self.width * memory_seconds
        sent = 2 * (ranks - 1) / ranks * tokens * self.width * cost.item_size
        reducing = 2 * self.depth * (profile.collective_seconds + sent / cost.link_rate) * (ranks > 1)
        return (linear + attention) / ranks + norms + reducing
