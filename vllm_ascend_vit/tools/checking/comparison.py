"""How far a result is from transformers in fp32, and how far it may be."""

from dataclasses import dataclass
from math import inf, isfinite

import torch
from torch import Tensor

from vllm_ascend_vit.ops.selfcheck import row_errors

_FLOAT32_NOISE = 2e-4
_MOST = 0.5  # however badly stock does, a result this far off is not right
_ROWS_SEARCHED = 256


@dataclass(frozen=True)
class Layer:
    name: str
    error: float
    stock_error: float
    """Of transformers itself, in the same dtype as ours."""
    rows: int
    """How many the errors are a mean of."""

    @property
    def limit(self) -> float:
        """Two right implementations round differently but by about as much, the more surely the more rows."""
        times_stock = 2 + 4 / self.rows**0.5
        return min(times_stock * (self.stock_error if isfinite(self.stock_error) else 0) + _FLOAT32_NOISE, _MOST)

    @property
    def departs(self) -> bool:
        return self.error > self.limit


@dataclass(frozen=True)
class Comparison:
    """One input through one of our paths."""

    subject: str
    path: str
    layers: tuple[Layer, ...]
    """In the order in which they run."""

    @property
    def departure(self) -> Layer | None:
        return next((layer for layer in self.layers if layer.departs), None)


def error_of(got: Tensor, truth: Tensor) -> float:
    """Rows count alike: a trained tower has a few huge ones, which would drown the rest in one norm."""
    return row_errors(got, truth).square().mean().sqrt().item()


def rows_are_misplaced(got: Tensor, truth: Tensor, limit: float) -> bool:
    """Whether most of the wrong rows are right somewhere else in `got`."""
    errors = row_errors(got, truth)
    wrong = (errors > limit).nonzero()[:_ROWS_SEARCHED, 0]
    distances = torch.cdist(truth[wrong], got.float(), compute_mode="donot_use_mm_for_euclid_dist")
    nearest = row_errors(got[distances.nan_to_num(nan=inf).argmin(dim=1)], truth[wrong])
    found = (nearest <= limit) & (4 * nearest < errors[wrong])  # in a flat picture, any neighbour is nearly as close
    return bool(2 * found.sum() > len(wrong))
