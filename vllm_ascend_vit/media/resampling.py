"""The fixed-point weights of torch's bicubic resize of bytes, along one axis."""

from functools import lru_cache
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

_MOST_SHIFT = 22
_MOST_COMB_VALUES = 2**23


class Axis(NamedTuple):
    """Output `i` is the sum of the inputs from `starts[i]`, times `weights[i]`, over `2 ** shift`."""

    starts: np.ndarray
    weights: np.ndarray
    shift: int

    def part(self, start: int, stop: int) -> "Axis":
        return Axis(self.starts[start:stop], self.weights[start:stop], self.shift)

    @property
    def inputs(self) -> tuple[int, int]:
        """The range that is read. It may run past the edge, with no weight there."""
        return int(self.starts[0]), int(self.starts[-1]) + self.weights.shape[1]


@lru_cache(maxsize=128)
def bicubic_axis(inputs: int, outputs: int) -> Axis:
    if inputs == outputs:
        return Axis(np.arange(outputs, dtype=np.int32), np.full((outputs, 1), 2, np.int16), 1)
    scale = inputs / outputs
    reach = 2 * max(scale, 1)
    taps = 2 * ceil(reach)
    if taps * inputs > _MOST_COMB_VALUES:
        raise ValueError(f"from {inputs} pixels to {outputs} is too steep a reduction")
    starts = (scale * (np.arange(outputs) + 0.5) - reach + 0.5).astype(np.int32).clip(min=0)
    exact = _torchs_weights(inputs, starts, taps)
    most = exact.max()
    shift = next((bits for bits in range(_MOST_SHIFT) if int(most * 2 ** (bits + 1) + 0.5) >= 2**15), _MOST_SHIFT)
    weights = (exact * 2**shift + np.copysign(0.5, exact)).astype(np.int16)
    used = np.flatnonzero(weights.any(axis=0))[-1] // 2 * 2 + 2
    return Axis(starts, np.ascontiguousarray(weights[:, :used]), shift)


def _torchs_weights(inputs: int, starts: np.ndarray, taps: int) -> np.ndarray:
    """Read off by resizing combs. A formula of ours could round otherwise, on a build that fuses multiply-adds."""
    period = taps + 1  # so that at most one tooth of a comb is in reach of an output
    combs = torch.zeros(1, 1, period, inputs, dtype=torch.float64, device="cpu")
    combs.numpy()[0, 0, np.arange(inputs) % period, np.arange(inputs)] = 1
    responses = F.interpolate(combs, (period, len(starts)), mode="bicubic", antialias=True)[0, 0].numpy()
    return responses[(starts[:, None] + np.arange(taps)) % period, np.arange(len(starts))[:, None]]
