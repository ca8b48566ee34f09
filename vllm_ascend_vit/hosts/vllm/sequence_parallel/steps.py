"""Send each step to the sharded forward pass or to vLLM's own.

vLLM traces a model once and drops the guards, so a test of the token count inside the graph would be frozen. The choice
is made before either graph is entered, which also leaves vLLM's graph, with its fusions, as it was.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from transformers import PreTrainedModel
from vllm.compilation.backends import set_model_tag
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.forward_context import get_forward_context

from vllm_ascend_vit.hosts.vllm.sequence_parallel.forward import ShardedDecoder, Sums


def largest_captured_step(vllm_config: VllmConfig) -> int:
    """A captured graph is replayed for any step of its size, decoding too, so it must hold the stock path."""
    config = vllm_config.compilation_config
    return 0 if config.cudagraph_mode == CUDAGraphMode.NONE else max(config.cudagraph_capture_sizes, default=0)


def route_steps(decoder: Any, vllm_config: VllmConfig, threshold: int) -> None:
    """Change this instance, since vllm-ascend patches vLLM's classes."""
    decoder.step_router = _Router(decoder, vllm_config, threshold)
    decoder.__class__ = _routed(decoder.__class__)


@cache
def _routed(base: Any) -> type:
    def call(self: Any, *arguments: Any, **options: Any) -> Any:
        return self.step_router(base.__call__, self, *arguments, **options)

    return type(base.__name__, (base,), {"__call__": call, "__module__": __name__})


def _sharded_form(decoder: Any) -> tuple[type, str]:
    """The class that is called as this decoder is, and its name for the positions."""
    if not isinstance(decoder, PreTrainedModel):
        return ShardedDecoder, "positions"
    from vllm_ascend_vit.hosts.vllm.sequence_parallel.transformers_backend import ShardedTransformersDecoder

    return ShardedTransformersDecoder, "position_ids"


class _Router:
    """Not a module, so that loaders and adapters find each weight once, under its own name."""

    def __init__(self, decoder: Any, vllm_config: VllmConfig, threshold: int) -> None:
        sharded_class, self._positions_name = _sharded_form(decoder)
        with set_model_tag("sequence_parallel"):  # its folder in the compile cache
            self._sharded = sharded_class(vllm_config=vllm_config, decoder=decoder)
        self._sharded.do_not_compile |= decoder.do_not_compile  # as with a rotary that rescales as it runs
        self._sums, self._threshold = Sums(decoder), threshold
        self._attention_name = decoder.layers[0].self_attn.attn.layer_name
        speculation = vllm_config.speculative_config
        self._longest_decode = 1 + (speculation.num_speculative_tokens if speculation else 0)
        self._started = False

    def __call__(self, stock: Callable[..., Any], decoder: Any, *arguments: Any, **options: Any) -> Any:
        positions = arguments[1] if len(arguments) > 1 else options[self._positions_name]
        first, self._started = not self._started, True
        if first and not get_forward_context().attn_metadata:
            self._warm_up(arguments, options)
        elif positions.shape[-1] >= self._threshold and self._has_prefill():
            return self._run_sharded(arguments, options)
        return stock(decoder, *arguments, **options)

    def _run_sharded(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        with self._sums.left_partial():
            return self._sharded(*arguments, **options)

    def _warm_up(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        """vLLM starts with a dummy batch of the longest step. It goes both ways, so both are compiled and profiled."""
        context = get_forward_context()
        first_experts = context.moe_layer_index
        self._run_sharded(arguments, options)
        context.moe_layer_index = first_experts

    def _has_prefill(self) -> bool:
        metadata = get_forward_context().attn_metadata
        if not metadata:  # a dummy batch
            return True
        batch = metadata[self._attention_name]
        longest = getattr(batch, "max_query_len", None)  # FlashInfer counts its prefills instead
        return getattr(batch, "num_prefills", 1) > 0 if longest is None else longest > self._longest_decode
