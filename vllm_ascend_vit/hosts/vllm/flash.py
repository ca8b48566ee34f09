"""vLLM's FlashAttention, as a candidate for GPUs."""

import sys
from collections.abc import Callable
from functools import partial

from torch import Tensor


def loaded_flash(head_size: int) -> Callable[..., Tensor] | None:
    """None unless vLLM has loaded one."""
    host = sys.modules.get("vllm.v1.attention.backends.fa_utils")
    if host is None or not hasattr(host, "flash_attn_varlen_func"):
        return None
    version = host.get_flash_attn_version(head_size=head_size)
    return partial(host.flash_attn_varlen_func, **({} if version is None else {"fa_version": version}))
