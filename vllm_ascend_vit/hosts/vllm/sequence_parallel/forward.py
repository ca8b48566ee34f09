"""The language model's forward pass with a sharded residual, on the host's own layers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from vllm.compilation.decorators import support_torch_compile
from vllm.config import VllmConfig
from vllm.model_executor.models.qwen3_moe import Qwen3MoeSparseMoeBlock
from vllm.sequence import IntermediateTensors

from vllm_ascend_vit.hosts.vllm.sequence_parallel.ops import all_gather, reduce_scatter, shard


def run_layers(
    decoder: Any, embeds: Tensor, attend: Callable[[Any, Tensor], Tensor], deepstack: dict[str, Tensor]
) -> Tensor:
    """All layers and the final norm. Call it inside `Sums.left_partial`."""
    layers, tokens = decoder.layers, embeds.shape[0]
    residual = shard(embeds)  # [tokens / ranks, hidden], as is `rows`
    whole = layers[0].input_layernorm(embeds)  # [tokens, hidden], as is `partial`
    for index, layer in enumerate(layers):
        partial = attend(layer, whole)
        rows, residual = layer.post_attention_layernorm(reduce_scatter(partial), residual)

        partial = layer.mlp(all_gather(rows, tokens))
        next_norm = layers[index + 1].input_layernorm if index + 1 < len(layers) else decoder.norm
        features = deepstack.get(f"deepstack_input_embeds_{index}")
        rows, residual = next_norm(reduce_scatter(partial, features), residual)
        whole = all_gather(rows, tokens)
    return whole


@support_torch_compile(
    dynamic_arg_dims={"input_ids": 0, "positions": -1, "inputs_embeds": 0, "deepstack_input_embeds": 0}
)
class ShardedDecoder(nn.Module):
    """`run_layers` with the decoder's signature. vLLM compiles it apart from the decoder's own graph."""

    def __init__(self, *, vllm_config: VllmConfig, decoder: Any) -> None:
        super().__init__()
        self.decoder = decoder

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: None = None,
        inputs_embeds: Tensor | None = None,
        deepstack_input_embeds: IntermediateTensors | None = None,
    ) -> Tensor:
        embeds = self.decoder.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
        deepstack = {} if deepstack_input_embeds is None else deepstack_input_embeds.tensors
        return run_layers(self.decoder, embeds, lambda layer, x: layer.self_attn(positions, x), deepstack)


class Sums:
    """The modules that end a layer's attention and its MLP with an all-reduce."""

    def __init__(self, decoder: Any) -> None:
        mlps = [layer.mlp for layer in decoder.layers]
        experts = [mlp.experts for mlp in mlps if isinstance(mlp, Qwen3MoeSparseMoeBlock)]
        self.expert_runners = [getattr(module, "runner", module) for module in experts]  # 0.23 has a layer around it
        self.linears = [layer.self_attn.o_proj for layer in decoder.layers]
        self.linears += [mlp.down_proj for mlp in mlps if not isinstance(mlp, Qwen3MoeSparseMoeBlock)]

    @contextmanager
    def left_partial(self) -> Iterator[None]:
        """Each returns this rank's term of the sum. A graph keeps the setting under which it was traced."""
        for linear in self.linears:
            linear.reduce_results = False
        for runner in self.expert_runners:
            runner._maybe_reduce_final_output = _trim_only
        try:
            yield
        finally:
            for linear in self.linears:
                linear.reduce_results = True
            for runner in self.expert_runners:
                del runner._maybe_reduce_final_output


def _trim_only(states: Tensor, width: int | None, output_is_reduced: bool | None = None) -> Tensor:
    """Some expert kernels pad the hidden size."""
    return states[..., :width] if width else states
