"""Our fused Q/K norm and mrope against transformers', with a checkpoint's own configuration and norm weights."""

import torch
from torch import Tensor

from vllm_ascend_vit.hosts.transformers.config import Model
from vllm_ascend_vit.hosts.transformers.stock_rotary import StockRotary
from vllm_ascend_vit.ops.mrope import mrope, mrope_
from vllm_ascend_vit.tools.checking.comparison import Comparison, Layer, error_of
from vllm_ascend_vit.tools.ranks import Rank

_TABLE_ROWS = 32768
_TOKENS = 131


@torch.no_grad()
def compare_mrope(rank: Rank, model: Model, dtype: torch.dtype) -> list[Comparison]:
    """With one tensor-parallel rank's share of the heads, cut from one QKV tensor as in vLLM."""
    stock = StockRotary(model)
    config, generator = stock.config, torch.Generator().manual_seed(0)
    table = stock.table(min(config.max_position_embeddings, _TABLE_ROWS)).to(rank.device, dtype)
    query_heads, key_heads = (max(n // rank.count, 1) for n in (config.num_attention_heads, config.num_key_value_heads))
    heads = [query_heads, key_heads, key_heads]
    qkv = torch.randn(_TOKENS, sum(heads), stock.head_size, generator=generator).to(dtype)
    positions = torch.randint(len(table), (3, _TOKENS), generator=generator)

    def compare(layer: int, positions: Tensor, in_place: bool) -> Layer:
        query, key, _ = qkv[: positions.shape[-1]].split(heads, dim=1)
        truth = torch.cat(stock(layer, positions, query.float(), key.float()), dim=1)
        theirs = torch.cat(stock(layer, positions, query, key), dim=1)
        query, key, _ = qkv[: len(query)].to(rank.device, copy=True).split(heads, dim=1)
        q_weight, k_weight = (w if w is None else w.to(rank.device, dtype) for w in stock.norm_weights[layer])
        layout = (table, stock.head_size, stock.sections, stock.interleaved)
        ours = (mrope_ if in_place else mrope)(
            positions.to(rank.device),
            query.flatten(1),
            key.flatten(1),
            *layout,
            q_norm_weight=q_weight,
            k_norm_weight=k_weight,
            norm_weight_offset=stock.kind.norm_weight_offset,
            eps=config.rms_norm_eps,
        )
        error = error_of(torch.cat(ours, dim=1).cpu().view(truth.shape), truth)
        return Layer(f"mrope of layer {layer}", error, error_of(theirs, truth), rows=truth.shape[:2].numel())

    subjects = {"image positions": positions, "one text position": positions[0, :1]}
    return [
        Comparison(subject, path, tuple(compare(layer, given, in_place) for layer in stock.norm_weights))
        for subject, given in subjects.items()
        for path, in_place in (("mrope", False), ("mrope_", True))
    ]
