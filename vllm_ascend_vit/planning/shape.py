"""The sizes of a tower, and how it cuts its input into frames."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import ClassVar, Literal, TypeVar

from vllm_ascend_vit.planning.plan import Frame, Grid

TANH_GELU = "gelu_pytorch_tanh"

ShapeT = TypeVar("ShapeT", bound="TowerShape")


@dataclass(frozen=True, kw_only=True)
class TowerShape(ABC):
    family: str
    """The model type that first had these layers."""
    depth: int
    heads: int
    head_size: int
    mlp_size: int
    out_size: int
    activation: str
    gated_mlp: bool = False
    norm_op: Literal["add_layer_norm", "add_rms_norm"] = "add_layer_norm"
    deepstack: tuple[int, ...] = ()
    """The blocks after which a deepstack merger reads the patches."""
    merge_size: int = 1
    window_blocks: tuple[int, ...] = ()
    """The blocks that attend within a window, not a whole frame."""
    window_side: int = 0
    """In patches."""

    input_name: ClassVar[str]
    grids_name: ClassVar[str]
    grids_form: ClassVar[str]

    @abstractmethod
    def check(self, grids: Sequence[Grid]) -> None:
        """Raise unless each grid is one that this tower can take."""

    @abstractmethod
    def patches(self, grid: Grid) -> int: ...

    @abstractmethod
    def frames(self, grids: Sequence[Grid]) -> list[Frame]: ...

    @abstractmethod
    def input_size(self, grids: Sequence[Grid]) -> list[int]: ...

    @property
    @abstractmethod
    def patch_values(self) -> int:
        """Values of the input behind one patch."""

    @property
    def width(self) -> int:
        return self.heads * self.head_size

    @property
    def merge_unit(self) -> int:
        """Patches in one token."""
        return self.merge_size**2

    @property
    def embedding_size(self) -> int:
        return self.out_size * (1 + len(self.deepstack))

    @property
    def full_blocks(self) -> int:
        """How many attend within a whole frame. Only they exchange."""
        return self.depth - len(self.window_blocks)

    @property
    def mlp_matrices(self) -> int:
        return 2 + self.gated_mlp

    @property
    def embed_weights(self) -> int:
        return self.width * self.patch_values

    @property
    def embed_weights_per_patch(self) -> float:
        return self.embed_weights

    @property
    def weights_per_patch(self) -> float:
        """Multiply-adds that one patch costs in all linear layers and convolutions."""
        return self.embed_weights_per_patch + self._block_weights + self._merger_weights / self.merge_unit

    @property
    def weights(self) -> int:
        return self.embed_weights + self._block_weights + self._merger_weights

    @property
    def _block_weights(self) -> int:
        return self.depth * self.width * (4 * self.width + self.mlp_matrices * self.mlp_size)

    @property
    def _merger_weights(self) -> int:
        merged = self.width * self.merge_unit
        return (1 + len(self.deepstack)) * merged * (merged + self.out_size)

    def cut_to(self: ShapeT, depth: int) -> ShapeT:
        """A shallower tower, of this one's first blocks."""
        deepstack, windows = (tuple(b for b in blocks if b < depth) for blocks in (self.deepstack, self.window_blocks))
        return replace(self, depth=depth, deepstack=deepstack, window_blocks=windows)


@dataclass(frozen=True, kw_only=True)
class VisionShape(TowerShape):
    """A grid is the frames, height and width of one image or video, in patches."""

    activation: str = TANH_GELU
    merge_size: int = 2
    patch_size: int = 16
    temporal_patch_size: int = 2
    channels: int = 3
    rotary_base: float = 10000.0

    input_name = "pixel_values"
    grids_name = "grid_thw"
    grids_form = "integers of shape [items, 3]"

    def check(self, grids: Sequence[Grid]) -> None:
        for index, grid in enumerate(grids):
            if len(grid) != 3 or min(grid) < 1:
                raise ValueError(f"grid_thw[{index}] is {list(grid)}, but must be three positive numbers")
            if grid[1] % self.merge_size or grid[2] % self.merge_size:
                rule = f"its height and width must be multiples of {self.merge_size}"
                raise ValueError(f"grid_thw[{index}] is {list(grid)}, but {rule}")

    def patches(self, grid: Grid) -> int:
        return prod(grid)

    def frames(self, grids: Sequence[Grid]) -> list[Frame]:
        frames, first = [], 0
        for count, height, width in grids:
            patches = height * width
            for _ in range(count):
                frames.append(Frame(first, patches, height, width))
                first += patches
        return frames

    def input_size(self, grids: Sequence[Grid]) -> list[int]:
        return [sum(map(prod, grids)), self.patch_values]

    @property
    def patch_values(self) -> int:
        return self.channels * self.temporal_patch_size * self.patch_size**2


@dataclass(frozen=True, kw_only=True)
class AudioShape(TowerShape):
    """A grid is one recording's steps of spectrogram, and the columns of the input that it takes with its padding.

    Convolutions turn each chunk of steps into patches, and a frame is a fixed run of chunks.
    """

    activation: str = "gelu"
    mel_bins: int = 128
    channels: int = 480
    chunk_steps: int = 100
    frame_chunks: int = 8

    input_name = "input_features"
    grids_name = "feature_lens"
    grids_form = "one integer a recording"
    STRIDE: ClassVar[int] = 8
    """Of the three convolutions together, along both axes."""
    STEPS_PER_SECOND: ClassVar[int] = 100

    def check(self, grids: Sequence[Grid]) -> None:
        for index, (steps, _) in enumerate(grids):
            if steps < 0:
                raise ValueError(f"feature_lens[{index}] is {steps}, but must not be negative")

    def patches(self, grid: Grid) -> int:
        chunks, rest = divmod(grid[0], self.chunk_steps)
        return chunks * self.chunk_patches + -(-rest // self.STRIDE)

    def frames(self, grids: Sequence[Grid]) -> list[Frame]:
        frames, first, most = [], 0, self.frame_chunks * self.chunk_patches
        for grid in grids:
            stop = first + self.patches(grid)
            for start in range(first, stop, most):
                patches = min(most, stop - start)
                frames.append(Frame(start, patches, 1, patches))
            first = stop
        return frames

    def input_size(self, grids: Sequence[Grid]) -> list[int]:
        return [self.mel_bins, sum(columns for _, columns in grids)]

    @property
    def patch_values(self) -> int:
        return self.mel_bins * self.STRIDE

    @property
    def chunk_patches(self) -> int:
        return -(-self.chunk_steps // self.STRIDE)

    @property
    def chunk_areas(self) -> list[int]:
        """The places in a chunk after each convolution."""
        return [-(-self.mel_bins // stride) * -(-self.chunk_steps // stride) for stride in (2, 4, 8)]

    @property
    def embed_weights(self) -> int:
        return sum(self._kernel_weights) + self._projection_weights

    @property
    def embed_weights_per_patch(self) -> float:
        convolving = sum(weights * area for weights, area in zip(self._kernel_weights, self.chunk_areas, strict=True))
        return convolving / self.chunk_patches + self._projection_weights

    @property
    def _kernel_weights(self) -> list[int]:
        return [3 * 3 * inputs * self.channels for inputs in (1, self.channels, self.channels)]

    @property
    def _projection_weights(self) -> int:
        return self.channels * -(-self.mel_bins // self.STRIDE) * self.width
