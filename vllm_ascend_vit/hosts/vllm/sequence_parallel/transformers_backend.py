"""From 0.35, vLLM serves Llama as transformers' own model, with vLLM's linear layers, norms and attention put in."""

from typing import Any

from torch import Tensor, nn
from vllm.compilation.decorators import support_torch_compile
from vllm.config import VllmConfig

from vllm_ascend_vit.hosts.vllm.sequence_parallel.forward import run_layers


# Like vLLM's own graph of these layers, it is not saved ahead of time.
@support_torch_compile(dynamic_arg_dims={"input_ids": 1, "inputs_embeds": 1, "position_ids": 1}, use_aot_compile=False)
class ShardedTransformersDecoder(nn.Module):
    """`ShardedDecoder` for that model, whose inputs and output have a batch axis of one."""

    def __init__(self, *, vllm_config: VllmConfig, decoder: Any) -> None:
        super().__init__()
        self.decoder = decoder

    def forward(
        self,
        input_ids: Tensor | None,
        inputs_embeds: Tensor | None,
        position_ids: Tensor,
        use_cache: bool,
        return_dict: bool,
    ) -> tuple[Tensor]:
        embeds = self.decoder.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        cos_sin = self.decoder.rotary_emb(embeds, position_ids=position_ids)

        def attend(layer: Any, x: Tensor) -> Tensor:
            output, _ = layer.self_attn(hidden_states=x[None], position_embeddings=cos_sin, attention_mask=None)
            return output[0]

        return (run_layers(self.decoder, embeds[0], attend, deepstack={})[None],)
