"""Measure the cost model's constants. All ranks work at once, so contention for memory and links is included."""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F

from vllm_ascend_vit.collectives import start_exchange
from vllm_ascend_vit.devices import device_for
from vllm_ascend_vit.ops import trials
from vllm_ascend_vit.planning.profile import DeviceProfile
from vllm_ascend_vit.planning.shape import TowerShape
from vllm_ascend_vit.tools.measuring.clock import median_seconds
from vllm_ascend_vit.tools.ranks import Rank
from vllm_ascend_vit.tower.kernels import TowerKernels, tower_spec

_ROWS = 2048
# Overlap is turned on only if it hides this much of an exchange, and shows in a block's time.
_LEAST_HIDDEN = 0.5
_LEAST_GAIN = 0.03
_LEAST_SLOWDOWN = 1.2  # less than this may be noise


@torch.inference_mode()
def calibrate(rank: Rank, shape: TowerShape, dtype: torch.dtype) -> DeviceProfile:
    kind, inputs = device_for(rank.device), trials.Inputs(rank.device)
    kernels = TowerKernels.choose(shape, dtype, rank.device, rank.group)
    spec = replace(tower_spec(shape, dtype), padded_head_size=kernels["attention"].padded_head_size)
    rows, width = max(_ROWS, kind.timing_rows), shape.width

    tile = min(rows, kind.row_tile or rows)
    sizes = [(3 * width, width), (width, width), (shape.mlp_size, width), (width, shape.mlp_size)]
    layers = [[inputs.normal(*size, dtype=dtype) for size in ((tile, n), (m, n), (m,))] for m, n in sizes]
    linear_seconds = median_seconds(rank, lambda: [F.linear(*layer) for layer in layers])

    attend = trials.usual_call("attention", kernels["attention"], spec, rows, inputs)
    attention_seconds = median_seconds(rank, attend)

    # The passes between the matmuls, through the kernels that will make them, and the values that each moves a column.
    passes = {shape.norm_op: (2, 4), "rotary_pack": (1, 6), "gelu": (shape.mlp_size / width, 2)}
    pass_seconds = pass_values = 0.0
    for op in [op for op in kernels if op in passes]:
        times, values = passes[op]
        call = trials.usual_call(op, kernels[op], spec, rows, inputs)
        pass_seconds += times * median_seconds(rank, call, repeats=4)
        pass_values += times * values * rows * width

    def exchange(values_to_each: int, fewer_from_rank_0: int = 0) -> Callable[[], Callable[[], object]]:
        from_each = [values_to_each - fewer_from_rank_0] + [values_to_each] * (rank.count - 1)
        to_each = [from_each[rank.index]] * rank.count
        send, receive = (torch.zeros(sum(sizes), dtype=dtype, device=rank.device) for sizes in (to_each, from_each))
        return lambda: start_exchange(send, receive, to_each, from_each, rank.group)

    values_to_each = 3 * rows * width // rank.count
    small, large, uneven = exchange(1), exchange(values_to_each), exchange(values_to_each, width)
    latency = median_seconds(rank, lambda: small()(), repeats=20)
    exchange_seconds = median_seconds(rank, lambda: large()(), repeats=4)
    slowdown = median_seconds(rank, lambda: uneven()(), repeats=4) / exchange_seconds

    def overlapped() -> None:
        finish = large()
        attend()
        finish()

    in_turn = median_seconds(rank, lambda: (attend(), large()()), rounds=9)
    gain = in_turn - median_seconds(rank, overlapped, rounds=9)

    speck = inputs.normal(4, 8, dtype=dtype)
    return DeviceProfile(
        name=f"{rank.count} x {kind.name()}",
        measured=True,
        linear_flops=2 * tile * sum(m * n for m, n in sizes) / linear_seconds,
        attention_flops=4 * width * sum(length**2 for length in trials.frame_lengths(rows)) / attention_seconds,
        memory_bytes_per_second=pass_values * dtype.itemsize / pass_seconds,
        link_bytes_per_second={rank.count: (rank.count - 1) * values_to_each * dtype.itemsize / exchange_seconds},
        collective_seconds=latency,
        launch_seconds=median_seconds(rank, lambda: F.linear(speck, speck), repeats=200),
        overlap=gain > max(_LEAST_HIDDEN * min(exchange_seconds, attention_seconds), _LEAST_GAIN * in_turn),
        uneven_slowdown=slowdown if slowdown > _LEAST_SLOWDOWN else 1,
    )
