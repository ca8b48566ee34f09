"""A vLLM worker extension that notes when the tower is called, and makes the model itself cost nothing."""

from time import monotonic
from typing import Any

import torch
from torch import Tensor


class Stopwatch:
    def hollow_out(self) -> None:
        """Everything up to the tower's `forward` stays as it is, ours or stock."""
        model = self.get_model()
        config, self.tower_calls = model.config.vision_config, []
        columns = config.out_hidden_size * (1 + len(config.deepstack_visual_indexes))

        def tower(x: Tensor, grid_thw: Any) -> Tensor:
            self.tower_calls.append(monotonic())
            return torch.zeros(len(x) // config.spatial_merge_size**2, columns, dtype=model.visual.dtype)

        def language_model(*_: Any, inputs_embeds: Tensor, **__: Any) -> Tensor:
            self.tower_calls = self.tower_calls or [monotonic()]  # for a prompt of text
            return inputs_embeds

        model.visual.forward, model.forward = tower, language_model

    def first_call(self) -> float | None:
        """Since this was last asked. The clock is the whole machine's."""
        calls, self.tower_calls = self.tower_calls, []
        return min(calls, default=None)
