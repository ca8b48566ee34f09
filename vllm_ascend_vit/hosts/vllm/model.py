"""vLLM's model class, with a `Takeover` for each instance."""

from functools import cache
from typing import Any

from vllm.config import VllmConfig

from vllm_ascend_vit.hosts.vllm.takeover import Takeover


@cache
def extend(base: Any, text_only: bool) -> type:
    class Extended(base):
        def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
            takeover = Takeover(vllm_config, text_only)
            with takeover.building(self):
                super().__init__(vllm_config=vllm_config, prefix=prefix)
            self.takeover = takeover

        if not text_only:
            takes_compact_patches = True

            def embed_multimodal(self, **inputs: Any) -> Any:
                return super().embed_multimodal(**self.takeover.as_stock_inputs(inputs))

        def load_weights(self, *arguments: Any, **options: Any) -> Any:
            self.takeover.expect_new_weights()
            return super().load_weights(*arguments, **options)

    # Speculative decoding and quantisation configs match on the class's name.
    Extended.__name__, Extended.__qualname__ = base.__name__, base.__qualname__
    return Extended
