"""transformers' own Q/K norm and rotary on a checkpoint's weights, to compare our mrope with."""

import re
import sys

import torch
from torch import Tensor

from vllm_ascend_vit.hosts.transformers.checkpoint import open_weights, weight_map
from vllm_ascend_vit.hosts.transformers.config import Model, load_class, load_config

# Not those of Omni's talker, or of a draft head.
_QUERY_NORM = re.compile(r"(?:thinker\.|model\.|language_model\.)+layers\.(\d+)\.self_attn\.q_norm\.weight$")

NormWeights = dict[int, tuple[Tensor, Tensor] | tuple[None, None]]


class StockRotary:
    """The language model's Q/K norm and rotary, on the CPU. No other weight of it is read."""

    def __init__(self, model: Model) -> None:
        self.kind, _, self.config = load_config(model)
        config, rope = self.config, self.config.rope_parameters
        self.head_size: int = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self.norm_weights: NormWeights = _norm_weights(model) if self.kind.qk_norm else {0: (None, None)}
        self._rotary = load_class(self.kind, self.kind.rotary)(config)
        self.sections: list[int] = list(rope.get("mrope_section") or self._rotary.mrope_section)
        self.interleaved: bool = rope.get("mrope_interleaved", self.kind.interleaved)

    def table(self, rows: int) -> Tensor:
        """The first rows of what vLLM calls cos_sin_cache, in fp32."""
        cos_and_sin = self._rotary(torch.empty(0, dtype=torch.float32), torch.arange(rows).expand(3, 1, -1))
        return torch.cat([doubled.flatten(0, -2)[:rows].chunk(2, dim=1)[0] for doubled in cos_and_sin], dim=1)

    def __call__(self, layer: int, positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        """query and key are [tokens, heads, head_size], and their dtype is that of the arithmetic."""
        normed = [self._normed(*pair)[None] for pair in zip((query, key), self.norm_weights[layer], strict=True)]
        cos, sin = self._rotary(query, positions.expand(3, -1)[:, None])
        modeling = sys.modules[type(self._rotary).__module__]
        if cos.ndim == 4:  # older transformers picks Qwen2.5-VL's sections only as it applies them
            query, key = modeling.apply_multimodal_rotary_pos_emb(*normed, cos, sin, self.sections, unsqueeze_dim=2)
        else:
            query, key = modeling.apply_rotary_pos_emb(*normed, cos, sin, unsqueeze_dim=2)
        return query[0], key[0]

    def _normed(self, heads: Tensor, weight: Tensor | None) -> Tensor:
        if self.kind.qk_norm is None:
            return heads
        norm = load_class(self.kind, self.kind.qk_norm)(self.head_size, self.config.rms_norm_eps)
        norm.load_state_dict({"weight": weight})
        return norm.to(heads.dtype)(heads)


def _norm_weights(model: Model) -> NormWeights:
    """For the layers in one file: the rest would mean downloading the whole language model."""
    files = weight_map(model)
    weights: NormWeights = {}
    together = (file for key, file in files.items() if _QUERY_NORM.match(key) and files.get(_twin(key)) == file)
    for file in sorted(together)[:1]:
        with open_weights(model, file) as tensors:
            for key, read in tensors.items():
                if (match := _QUERY_NORM.match(key)) and _twin(key) in tensors:
                    weights[int(match[1])] = read(), tensors[_twin(key)]()
    if not weights:
        raise ValueError(f"{model} lacks the language model's q_norm and k_norm weights")
    return dict(sorted(weights.items()))


def _twin(query_norm: str) -> str:
    return query_norm.replace(".q_norm.", ".k_norm.")
