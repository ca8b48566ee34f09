"""Run one of transformers' towers on our forward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from vllm_ascend_vit.models import describe, kind_of, shape_from_config
from vllm_ascend_vit.settings import settings
from vllm_ascend_vit.tower.forward import Setup
from vllm_ascend_vit.tower.layers import Layers
from vllm_ascend_vit.tower.parts import Tap, Values
from vllm_ascend_vit.tower.runner import Grids, Runner


class Adapter:
    """Looks the layers up at each call, so the model may still be moved, cast or updated."""

    def __init__(self, tower: Any, group: ProcessGroup | None) -> None:
        self.tower = tower
        self.runner = Runner(shape_from_config(tower.config), settings(), group)
        self.result_dtype: torch.dtype | None = None
        """If it is not that of the weights."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.runner.settings = settings()  # not those of the machine that saved it

    def weight(self) -> Tensor:
        """One that tells the tower's device and dtype."""
        return self.tower.get_parameter(kind_of(self.runner.shape).float_weight)

    def setup(self) -> Setup:
        weight = self.weight()
        with self.runner.turn:
            return self.runner.setup(weight.device, weight.dtype)

    def patches_after(self, block: int) -> Tap:
        """A tap for the residual stream itself: a token's patches side by side."""
        size = self.runner.shape.width * self.runner.shape.merge_unit
        return Tap(block, size, lambda patches: patches.view(-1, size))

    def __call__(self, values: Values, grids: Grids, more_taps: Sequence[Tap] = ()) -> Tensor:
        with self.runner.turn:
            setup = self.setup()
            if isinstance(values, Tensor) and not values.is_floating_point():
                name = self.runner.shape.input_name
                self.runner.agree({f"the dtype of {name}": values.dtype}, setup.device)  # or the others would wait
                raise ValueError(f"{name} must be the processor's normalised floats; got {values.dtype}")
            parts = describe(self.tower, Layers(setup))
            return self.runner(setup, parts._replace(taps=[*parts.taps, *more_taps]), values, grids, self.result_dtype)
