"""Run one of transformers' vision models on our forward pass."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from vllm_ascend_vit.planning.shape import TowerShape
from vllm_ascend_vit.tower.forward import Setup
from vllm_ascend_vit.tower.parts import Tap
from vllm_ascend_vit.tower.qwen3_vl import TANH_GELU, describe
from vllm_ascend_vit.tower.runner import Grids, Runner


class Adapter:
    """Looks the layers up at each call, so the model may still be moved, cast or given adapters."""

    def __init__(self, visual: Any, group: ProcessGroup | None) -> None:
        self.visual = visual
        self.runner = Runner(TowerShape.from_config(visual.config), group)

    def setup(self) -> Setup:
        table = self.visual.pos_embed.weight
        return self.runner.setup(table.device, table.dtype)

    def patches_after(self, block: int) -> Tap:
        """A tap for the residual stream itself: a token's patches side by side."""
        size = self.runner.shape.width * self.runner.shape.merge_unit
        return Tap(block, size, lambda patches: patches.view(-1, size))

    def __call__(self, pixel_values: Tensor, grid_thw: Grids, more_taps: Sequence[Tap] = ()) -> Tensor:
        if not pixel_values.is_floating_point():
            raise ValueError(f"pixel_values must be the processor's normalised floats; got {pixel_values.dtype}")
        setup = self.setup()
        in_epilogue = isinstance(self.visual.blocks[0].mlp.act_fn, nn.Identity)
        gelu = setup.kernels.gelu.run if self.visual.config.hidden_act == TANH_GELU and not in_epilogue else None
        parts = describe(self.visual, self.runner.shape, gelu)
        return self.runner(setup, parts._replace(taps=[*parts.taps, *more_taps]), pixel_values, grid_thw)
