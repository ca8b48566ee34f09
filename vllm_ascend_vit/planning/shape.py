"""The sizes of a vision tower."""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class TowerShape:
    depth: int
    heads: int
    head_size: int
    mlp_size: int
    out_size: int
    deepstack: tuple[int, ...]
    """The blocks after which a deepstack merger reads the patches."""
    patch_size: int = 16
    temporal_patch_size: int = 2
    channels: int = 3
    merge_size: int = 2
    position_side: int = 48
    """The learned position table is a square of this side."""
    rotary_base: float = 10000.0

    @classmethod
    def from_config(cls, config: Any) -> "TowerShape":
        """From a Qwen3-VL `vision_config`."""
        rotary = getattr(config, "rope_parameters", None) or {}
        return cls(
            depth=config.depth,
            heads=config.num_heads,
            head_size=config.hidden_size // config.num_heads,
            mlp_size=config.intermediate_size,
            out_size=config.out_hidden_size,
            deepstack=tuple(config.deepstack_visual_indexes),
            patch_size=config.patch_size,
            temporal_patch_size=config.temporal_patch_size,
            channels=config.in_channels,
            merge_size=config.spatial_merge_size,
            position_side=int(config.num_position_embeddings**0.5),
            rotary_base=rotary.get("rope_theta", cls.rotary_base),
        )

    @property
    def width(self) -> int:
        return self.heads * self.head_size

    @property
    def merge_unit(self) -> int:
        """Patches in one token."""
        return self.merge_size**2

    @property
    def patch_values(self) -> int:
        """Columns of `pixel_values`."""
        return self.channels * self.temporal_patch_size * self.patch_size**2

    @property
    def embedding_size(self) -> int:
        return self.out_size * (1 + len(self.deepstack))

    @property
    def weights_per_patch(self) -> float:
        """Multiply-adds that one patch costs in all linear layers."""
        return self._patch_weights + self._merger_weights / self.merge_unit

    @property
    def weights(self) -> int:
        return self._patch_weights + self._merger_weights

    @property
    def _patch_weights(self) -> int:
        return self.width * (self.patch_values + self.depth * (4 * self.width + 2 * self.mlp_size))

    @property
    def _merger_weights(self) -> int:
        merged = self.width * self.merge_unit
        return (1 + len(self.deepstack)) * merged * (merged + self.out_size)

    def cut_to(self, depth: int) -> "TowerShape":
        """A shallower tower with the deepstack mergers that fall inside it."""
        return replace(self, depth=depth, deepstack=tuple(block for block in self.deepstack if block < depth))


_SMALL = TowerShape(depth=24, heads=16, head_size=64, mlp_size=4096, out_size=2048, deepstack=(5, 11, 17))
_LARGE = TowerShape(depth=27, heads=16, head_size=72, mlp_size=4304, out_size=4096, deepstack=(8, 16, 24))

BUILT_IN_SHAPES = {
    "qwen3-vl-2b": _SMALL,
    "qwen3-vl-4b": replace(_SMALL, out_size=2560),
    "qwen3-vl-8b": _LARGE,
    "qwen3-vl-32b": replace(_LARGE, out_size=5120),
    "qwen3-vl-30b-a3b": replace(_LARGE, out_size=2048),
    "qwen3-vl-235b-a22b": _LARGE,
}
