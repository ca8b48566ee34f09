"""Calls of each op, on the published models' shapes, and the comparison of a kernel with the reference."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from vllm_ascend_vit.devices.base import Lengths, MropeSpec, TowerSpec
from vllm_ascend_vit.ops import reference

TABLE_LENGTH = 200


class Memory:
    """Seeded buffers. A case hands out views of them, so comparing whole buffers shows any stray write."""

    def __init__(self, dtype, device):
        self.dtype, self.device, self.buffers = dtype, device, []
        self.generator = torch.Generator().manual_seed(0)

    def keep(self, tensor):
        self.buffers.append(tensor.to(self.device))
        return self.buffers[-1]

    def normal(self, *shape, mean=0.0, std=1.0):
        return self.keep((torch.randn(shape, generator=self.generator) * std + mean).to(self.dtype))

    def cos_sin(self, rows, size, dtype):
        angles = torch.rand(rows, size // 2, generator=self.generator) * 2 * torch.pi
        return self.keep(torch.cat([angles.cos(), angles.sin()], dim=1).to(dtype))


class TowerCase:
    def candidates(self, device, dtype):
        return device.tower_candidates(self.op, TowerSpec(dtype, self.heads, self.size))

    def results(self, run, memory):
        """Everything that the call returned or could have written."""
        return [run(*self.arguments(memory)), memory.buffers]


@dataclass(frozen=True)
class RotaryPack(TowerCase):
    op = "rotary_pack"
    heads: int
    size: int
    padded: int | None = None
    windows: int = 1
    planar: bool = True
    patches: int = 37

    def arguments(self, memory):
        qkv = memory.normal(self.patches, 3, self.heads, self.size)
        head = (-(-self.heads // self.windows), self.padded or self.size)
        if self.planar:
            out = memory.normal(self.windows, 3, self.patches + 1, *head).transpose(1, 2)
        else:
            out = memory.normal(self.windows, self.patches + 1, 3, *head)
        return qkv, memory.cos_sin(self.patches, self.size, torch.float32), out[:, :-1]


@dataclass(frozen=True)
class AddLayerNorm(TowerCase):
    op = "add_layer_norm"
    heads: int
    size: int
    mean: float = 0.0
    std: float = 1.0
    patches: int = 19

    def arguments(self, memory):
        width = self.heads * self.size
        residual = memory.normal(self.patches + 1, width + 8, mean=self.mean, std=self.std)[:-1, :width]
        delta = memory.normal(self.patches, width, std=self.std)
        return residual, delta, memory.normal(width, mean=1.0, std=0.2), memory.normal(width), 1e-6

    def results(self, run, memory):
        arguments = self.arguments(memory)
        returned = [x.clone() for x in run(*arguments)]
        arguments[0].zero_()  # the sum may or may not have overwritten it
        return [returned, memory.buffers]


@dataclass(frozen=True)
class AddRmsNorm(AddLayerNorm):
    op = "add_rms_norm"

    def arguments(self, memory):
        residual, delta, weight, _, eps = super().arguments(memory)
        return residual, delta, weight, eps


@dataclass(frozen=True)
class Gelu(TowerCase):
    op = "gelu"
    heads, size = 16, 72

    def results(self, run, memory):
        return run(memory.normal(19, 4304, std=3.0))


@dataclass(frozen=True)
class Attention(TowerCase):
    op = "attention"
    heads: int
    size: int
    queries: tuple[int, ...]
    keys: tuple[int, ...]
    padded: int | None = None

    def __repr__(self):
        return f"Attention({self.heads}x{self.size}, {len(self.keys)} frames, {sum(self.keys)} keys)"

    def results(self, run, memory):
        query = memory.normal(sum(self.queries), 3, self.heads, self.size)[:, 0]
        inputs = [query, *memory.normal(sum(self.keys), 3, self.heads, self.size)[:, 1:].unbind(1)]
        if self.padded:
            inputs = [F.pad(x, (0, self.padded - self.size)).contiguous() for x in inputs]
        out = memory.normal(sum(self.queries), self.heads + 1, self.size)[:, 1:]
        return [run(*inputs, Lengths(self.queries, self.keys), self.size**-0.5, out), memory.buffers]


@dataclass(frozen=True)
class Mrope:
    op = "mrope"
    query_heads: int
    key_heads: int
    size: int = 128
    sections: tuple[int, ...] = (24, 20, 20)
    interleaved: bool = True
    normed: bool = True
    offset: float = 0.0
    gated: bool = False
    """Q comes as [tokens, heads, size], with each head's gate between the heads."""
    text_only: bool = False
    in_place: bool = False
    fp32_table: bool = False
    std: float = 1.0
    tokens: int = 11

    @property
    def rotary_size(self):
        return 2 * sum(self.sections) or self.size

    def table_dtype(self, dtype):
        return torch.float32 if self.fp32_table else dtype

    def candidates(self, device, dtype):
        shape = (self.query_heads, self.key_heads, self.size, self.rotary_size)
        return device.mrope_candidates(
            MropeSpec(dtype, self.table_dtype(dtype), *shape, self.sections, self.interleaved, self.normed, self.normed)
        )

    def arguments(self, memory):
        positions = memory.keep(torch.randint(TABLE_LENGTH, (3, self.tokens + 5), generator=memory.generator))[:, 1:-4]
        widths = [self.query_heads * self.size * (1 + self.gated)] + 2 * [self.key_heads * self.size]
        query, key, _ = memory.normal(self.tokens + 1, sum(widths), std=self.std)[:-1].split(widths, dim=1)
        if self.gated:
            query = query.unflatten(1, (-1, 2, self.size))[:, :, 0]
        table = memory.cos_sin(TABLE_LENGTH, self.rotary_size, self.table_dtype(memory.dtype))
        weights = [memory.normal(self.size, mean=1 - self.offset, std=0.2) if self.normed else None for _ in "qk"]
        layout = (self.size, self.sections, self.interleaved)
        positions = positions[0] if self.text_only else positions
        return positions, query, key, table, *layout, *weights, self.offset, 1e-6, self.in_place

    def results(self, run, memory):
        arguments = self.arguments(memory)
        returned = run(*arguments)
        assert self.in_place or all(x.is_contiguous() for x in returned)
        returned = [x.clone() for x in returned]
        if self.in_place:
            for x in arguments[1:3]:
                x.zero_()  # the results may or may not have overwritten them
        return [returned, memory.buffers]


QWEN3_5 = {"size": 256, "sections": (11, 11, 10), "offset": 1.0, "gated": True}
QWEN2_5 = {"sections": (16, 24, 24), "interleaved": False, "normed": False}
ASR = {"sections": (), "interleaved": False, "text_only": True}

TRITON_CASES = {
    "rotary-large-padded": RotaryPack(16, 72, padded=128),
    "rotary-large": RotaryPack(16, 72, patches=70),
    "rotary-large-3-ranks": RotaryPack(16, 72, windows=3, planar=False),
    "rotary-small-2-ranks": RotaryPack(16, 64, windows=2, planar=False),
    "rotary-more-ranks-than-heads": RotaryPack(3, 64, windows=4, planar=False, patches=4),
    "rotary-qwen2.5-padded": RotaryPack(16, 80, padded=128, patches=4),
    "rotary-qwen3.5-8-ranks": RotaryPack(12, 64, windows=8, planar=False, patches=4),
    "rotary-omni-audio-8-ranks": RotaryPack(20, 64, windows=8, planar=False, patches=13),
    "rotary-asr-small": RotaryPack(14, 64, patches=13),
    "norm-large": AddLayerNorm(16, 72),
    "norm-small": AddLayerNorm(16, 64),
    "norm-qwen3.5": AddLayerNorm(12, 64),
    "norm-omni-audio-thousands": AddLayerNorm(20, 64, mean=3000.0, std=2000.0),
    "norm-asr-small": AddLayerNorm(14, 64, patches=5),
    "rms-norm-qwen2.5": AddRmsNorm(16, 80, mean=0.5),
    "rms-norm-qwen2.5-thousands": AddRmsNorm(16, 80, mean=3000.0, std=2000.0, patches=5),
    "mrope-qwen3": Mrope(32, 8),
    "mrope-qwen3-235b-in-place": Mrope(64, 4, in_place=True),
    "mrope-qwen3-text-thousands": Mrope(4, 1, text_only=True, std=3000.0),
    "mrope-qwen3-fp32-table": Mrope(8, 2, normed=False, fp32_table=True),
    "mrope-qwen3.5": Mrope(24, 4, **QWEN3_5),
    "mrope-qwen3.5-in-place-no-norm": Mrope(8, 2, **QWEN3_5, normed=False, in_place=True),
    "mrope-no-sections": Mrope(3, 1, size=96, sections=(), text_only=True),
    "mrope-qwen2.5": Mrope(28, 4, **QWEN2_5),
    "mrope-asr": Mrope(16, 8, **ASR, tokens=5),
}
VENDOR_CASES = {
    "gelu": Gelu(),
    "attention-large": Attention(16, 72, (24, 4, 100), (24, 4, 100)),
    "attention-small": Attention(8, 64, (36,), (36,)),
    "attention-fewer-queries": Attention(5, 80, (4, 30), (16, 60)),
    "attention-qwen2.5-windows": Attention(16, 80, (64, 16, 32, 8), (64, 16, 32, 8)),
    "attention-qwen3.5": Attention(12, 64, (60,), (60,)),
    **{f"attention-audio-{heads}": Attention(heads, 64, (104, 1, 45), (104, 1, 45)) for heads in (20, 16, 14)},
    "attention-many-frames": Attention(1, 72, (4,) * 2100, (4,) * 2100),
    "attention-many-rows": Attention(1, 64, (4,) * 70, (1000,) * 70),
}


def assert_matches_reference(case, candidate, dtype, device="cpu"):
    if isinstance(case, Attention):
        case = replace(case, padded=candidate.padded_head_size)
    actual = case.results(candidate.run, Memory(dtype, device))
    expected = case.results(getattr(reference, case.op), Memory(dtype, "cpu"))
    # Our kernels round once, like the reference. The vendors' also round cosines, norms or probabilities, an error
    # that follows the size of the inputs (up to 4 here) and not of the result.
    eps = torch.finfo(dtype).eps
    rtol, atol = max(eps, 1e-5), 1e-5 if candidate.ours else max(4 * eps, 1e-5)
    torch.testing.assert_close(
        actual, expected, rtol=rtol, atol=atol, check_device=False, msg=lambda text: f"{candidate.name}: {text}"
    )


THREE_ROW_CASES = {
    "rotary": RotaryPack(2, 72, patches=3),
    "norm": AddLayerNorm(2, 72, patches=3),
    "mrope": Mrope(2, 1, tokens=3),
}


def with_distant_rows(case, candidate):
    """The candidate, given an input whose third row starts past 2^31 elements. The gaps are never touched."""
    index = 0 if case.op == "rotary_pack" else 1

    def run(*arguments):
        near = arguments[index]
        far = near.new_empty_strided(near.shape, (2**30 + 8, *near.stride()[1:])).copy_(near)
        return candidate.run(*arguments[:index], far, *arguments[index + 1 :])

    return replace(candidate, run=run)
