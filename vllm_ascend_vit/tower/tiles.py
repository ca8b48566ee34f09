"""A rank's rows of the residual stream, in tiles that go through the linear layers one at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_ascend_vit.planning.plan import Span, cut_spans
from vllm_ascend_vit.tower.parts import Norm

_FLOAT16_LIMIT = torch.finfo(torch.float16).max - 1000  # the hosts' own


@dataclass
class Tile:
    rows: slice
    tokens: slice
    _residual: Tensor
    cos_sin: Tensor
    _pending: Tensor | None = None

    def add(self, delta: Tensor) -> None:
        """Add to the residual. The sum is put off, so that the next norm makes it in the same pass."""
        self._pending = delta

    def normed(self, norm: Norm) -> Tensor:
        if self._pending is None:
            return norm.alone(self._residual)
        normed, self._residual = norm.of_sum(self._residual, self._pending)
        self._pending = None
        return normed

    def patches(self) -> Tensor:
        if self._pending is not None:
            self._residual += self._pending
            self._pending = None
        return self._residual

    def saturate(self) -> None:
        if self._residual.dtype == torch.float16:
            self.patches().clamp_(-_FLOAT16_LIMIT, _FLOAT16_LIMIT)


def make_tiles(
    embed: Callable[[Sequence[Span]], tuple[Tensor, Tensor]], spans: Sequence[Span], unit: int, most_rows: int | None
) -> list[Tile]:
    """Embed these patches only, in tiles of whole tokens. An idle rank gets no tiles, and so launches nothing."""
    if not spans:
        return []
    patches = sum(span.stop - span.start for span in spans)
    tokens, count = patches // unit, -(-patches // (most_rows or patches))
    step = -(-tokens // count)
    tiles = []
    for start in range(0, tokens, step):
        stop = min(start + step, tokens)
        rows = slice(start * unit, stop * unit)
        tiles.append(Tile(rows, slice(start, stop), *embed(cut_spans(spans, rows.start, rows.stop))))
    return tiles
