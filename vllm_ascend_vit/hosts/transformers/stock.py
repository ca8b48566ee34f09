"""transformers' own tower, Q/K norm and rotary on a checkpoint's weights, to compare ours with."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.models.qwen3_vl import modeling_qwen3_vl as modeling
from transformers.utils import SAFE_WEIGHTS_NAME

from vllm_ascend_vit.hosts.transformers.checkpoint import Model, load_config, open_weights, weight_map
from vllm_ascend_vit.planning.plan import Grid

_QUERY_NORM = re.compile(r"\.layers\.(\d+)\.self_attn\.q_norm\.weight$")


def run_stock(
    visual: Any, pixel_values: Tensor, grids: list[Grid], read: Callable[[Tensor], Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """The embeddings in our layout, and what `read` makes of the patches after each block."""
    table, seen = visual.pos_embed.weight, []
    hooks = [block.register_forward_hook(lambda _, __, patches: seen.append(read(patches))) for block in visual.blocks]
    output = visual(pixel_values.to(table.device, table.dtype), grid_thw=torch.tensor(grids, device=table.device))
    for hook in hooks:
        hook.remove()
    return torch.cat([output.pooler_output, *output.deepstack_features], dim=1), seen


class StockRotary:
    """The language model's Q/K norm and rotary, on the CPU. No other weight of it is read."""

    def __init__(self, model: Model) -> None:
        self.config = load_config(model).text_config
        self.norm_weights = _norm_weights(model)
        self._rotary = modeling.Qwen3VLTextRotaryEmbedding(self.config)
        self.sections: list[int] = list(self._rotary.mrope_section)
        self.interleaved: bool = self.config.rope_parameters.get("mrope_interleaved", True)

    def table(self, rows: int) -> Tensor:
        """The first rows of what vLLM calls cos_sin_cache, in fp32."""
        cos_and_sin = self._rotary(torch.empty(0, dtype=torch.float32), torch.arange(rows).expand(3, 1, -1))
        return torch.cat([doubled[0].chunk(2, dim=1)[0] for doubled in cos_and_sin], dim=1)

    def __call__(self, layer: int, positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        """query and key are [tokens, heads, head_size], and their dtype is that of the arithmetic."""
        normed = []
        for heads, weight in zip((query, key), self.norm_weights[layer], strict=True):
            norm = modeling.Qwen3VLTextRMSNorm(len(weight), self.config.rms_norm_eps)
            norm.load_state_dict({"weight": weight})
            normed.append(norm.to(heads.dtype)(heads[None]))
        cos, sin = self._rotary(query, positions.expand(3, -1)[:, None])
        query, key = modeling.apply_rotary_pos_emb(*normed, cos, sin, unsqueeze_dim=2)
        return query[0], key[0]


def _norm_weights(model: Model) -> dict[int, tuple[Tensor, Tensor]]:
    """For the layers in one file: the rest would mean downloading the whole language model."""
    files, weights = weight_map(model), {}
    together = (file for key, file in files.items() if _QUERY_NORM.search(key) and files.get(_twin(key)) == file)
    with open_weights(model, min(together, default=SAFE_WEIGHTS_NAME)) as tensors:
        keys = set(tensors.keys())
        for key in keys:
            if (match := _QUERY_NORM.search(key)) and _twin(key) in keys:
                weights[int(match[1])] = tensors.get_tensor(key), tensors.get_tensor(_twin(key))
    if not weights:
        raise ValueError(f"{model} lacks the language model's q_norm and k_norm weights")
    return dict(sorted(weights.items()))


def _twin(query_norm: str) -> str:
    return query_norm.replace(".q_norm.", ".k_norm.")
