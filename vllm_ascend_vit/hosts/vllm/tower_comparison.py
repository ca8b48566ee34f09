"""Our tower beside vLLM's own forward pass, on the loaded weights and through the method that serves requests.

How far two right towers differ depends on the weights, the dtype and any quantisation. So it is measured: vLLM's tower
runs a second time with each layer's result off by about one rounding, and ours may differ by a few times as much.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from vllm.config import VllmConfig

from vllm_ascend_vit.hosts.vllm import probes
from vllm_ascend_vit.hosts.vllm.consensus import StandAside, together
from vllm_ascend_vit.hosts.vllm.tower import Tower
from vllm_ascend_vit.ops.selfcheck import row_errors
from vllm_ascend_vit.planning.plan import Grid
from vllm_ascend_vit.planning.shape import AudioShape

# An image that is taller than one of Qwen2.5-VL's windows, and a video of two frames.
_GRIDS = [(1, 10, 6), (2, 4, 6)]
_TIMES_ROUNDING = 3
_FLOAT32_NOISE = 1e-4  # sums in another order, and other forms of the same functions
_LEAST_ROUNDING = 1e-5  # enough to move some quantised activations by a step, as float32's own noise may


class _Batch(NamedTuple):
    inputs: dict[str, Tensor]
    grids: list[Grid]


class _Reference(NamedTuple):
    batch: _Batch
    result: Tensor
    limits: Tensor
    """[items, levels of the embedding]"""


def compare_tower(model: Any, tower: Tower, vllm_config: VllmConfig) -> bool:
    """Raises `StandAside` on all ranks if ours differs on any. False if vLLM's own result was not a number."""
    comparison = _Comparison(model, tower)
    stock, alone, shared = tower.forward_passes()
    with together("vLLM's own forward pass"):
        references, refusals = [], []
        for batch in _batches(tower, probes.sends_raw_bytes(vllm_config)):
            try:
                references.append(comparison.reference(stock, batch))
            except Exception as error:  # what vLLM's tower cannot take, it is never given
                refusals.append(error)
        if not references:
            raise refusals[0]
    # With no collective first: a rank that raised between two exchanges would leave the others waiting.
    with together("ours"):
        for reference in references:
            comparison.require_match(alone, reference)
    if tower.runner.ranks > 1:
        with together("ours, with shared frames,"):
            comparison.require_match(shared, references[0])
    return bool(references[0].limits.isfinite().all())


def _batches(tower: Tower, raw_bytes: bool) -> list[_Batch]:
    """Each form of input that vLLM might send, the likeliest first."""
    shape, setup, generator = tower.runner.shape, tower.setup, torch.Generator("cpu").manual_seed(0)

    def draw(grids: list[Grid], dtype: torch.dtype) -> Tensor:
        values = torch.randint(256, shape.input_size(grids), generator=generator, device="cpu")
        return (values / 127.5 - 1 if dtype.is_floating_point else values).to(setup.device, dtype)

    def pictures(grids: list[Grid], dtype: torch.dtype) -> _Batch:
        return _Batch({"pixel_values": draw(grids, dtype), "image_grid_thw": torch.tensor(grids, device="cpu")}, grids)

    def sounds(lengths: list[int], place: torch.device) -> _Batch:
        grids: list[Grid] = [(length, length) for length in lengths]
        steps = torch.tensor(lengths, device=place)
        inputs = {"input_audio_features": draw(grids, setup.dtype), "audio_feature_lengths": steps}
        mask = torch.arange(max(lengths), device=place) < steps[:, None]
        return _Batch(inputs | {"feature_attention_mask": mask}, grids)

    if isinstance(shape, AudioShape):
        lengths = [shape.frame_chunks * shape.chunk_steps + 30, 45]  # more than a frame, and less than a chunk
        # Some releases need the lengths on the host, and some on the device.
        return [sounds(lengths, place) for place in dict.fromkeys((torch.device("cpu"), setup.device))]
    if raw_bytes:
        return [pictures([*_GRIDS], torch.uint8)]
    return [pictures([*_GRIDS], setup.dtype), pictures([(1, 4, 4)], torch.uint8)]


class _Comparison:
    def __init__(self, model: Any, tower: Tower) -> None:
        self._model, self._tower, self._shape = model, tower, tower.runner.shape

    def reference(self, stock: Callable[..., Tensor], batch: _Batch) -> _Reference:
        result = self._run(stock, batch)
        with self._rounding_differently():
            noise = self._errors(self._run(stock, batch), result, batch)
        # A small item may be lucky, so its noise counts as no less than the batch's.
        return _Reference(batch, result, _TIMES_ROUNDING * noise.maximum(noise.mean(dim=0)) + _FLOAT32_NOISE)

    def require_match(self, ours: Callable[..., Tensor], reference: _Reference) -> None:
        result = self._run(ours, reference.batch)
        if result.shape != reference.result.shape:
            raise StandAside(f"ours gives shape {list(result.shape)}, and vLLM's {list(reference.result.shape)}")
        errors, limits = self._errors(result, reference.result, reference.batch).flatten(), reference.limits.flatten()
        worst = (errors / limits).nan_to_num(nan=0).argmax()
        if errors[worst] > limits[worst]:
            raise StandAside(
                f"ours differs from vLLM's by {errors[worst]:.2g}, and rounding explains {limits[worst]:.2g}"
            )

    def _run(self, forward: Callable[..., Tensor], batch: _Batch) -> Tensor:
        """The tower's own result: the model may go on to add columns, or to prune rows."""
        results = []

        def recorded(*arguments: Any, **options: Any) -> Tensor:
            results.append(forward(*arguments, **options))
            return results[-1]

        with patch.object(self._tower.module, "forward", recorded):
            self._model.embed_multimodal(**{name: value.clone() for name, value in batch.inputs.items()})
        return torch.cat(results).cpu().float()

    def _errors(self, got: Tensor, wanted: Tensor, batch: _Batch) -> Tensor:
        """The mean relative error of each item's tokens, in the main embedding and in each deepstack level."""
        errors = row_errors(*(rows.unflatten(1, (-1, self._shape.out_size)) for rows in (got, wanted)))
        tokens = [self._shape.patches(grid) // self._shape.merge_unit for grid in batch.grids]
        return torch.stack([item.mean(dim=0) for item in errors.split(tokens)])

    @contextmanager
    def _rounding_differently(self) -> Iterator[None]:
        step = max(torch.finfo(self._tower.setup.dtype).eps, _LEAST_ROUNDING)
        generator = torch.Generator("cpu").manual_seed(0)

        def nudge(_: Any, __: Any, output: Any) -> Any:
            x = output[0] if isinstance(output, tuple) else output
            factors = 1 + step * (torch.rand(x.shape[-1], generator=generator, dtype=torch.float32, device="cpu") - 0.5)
            x = (x * factors.to(x.device)).to(x.dtype)
            return (x, *output[1:]) if isinstance(output, tuple) else x

        with ExitStack() as hooks:
            for module in self._tower.module.modules():
                if any(True for _ in module.parameters(recurse=False)):
                    hooks.enter_context(module.register_forward_hook(nudge))
            yield
