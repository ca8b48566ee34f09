"""Ways in which a later vLLM might differ from 0.36. As a worker extension, it makes those that HOST_CHANGES names."""

import os
import sys
from importlib import import_module
from types import ModuleType

import torch
from vllm.model_executor.models.qwen3 import Qwen3Attention
from vllm.model_executor.models.qwen3_vl import Qwen3_VisionBlock, Qwen3_VisionTransformer

from tests.serving.op_counter import OpCounter


def scaled_branch(change, factor=0.5):
    def forward(self, x, **attention_options):
        x = x + self.attn(self.norm1(x), **attention_options)
        return x + factor * self.mlp(self.norm2(x))

    change.setattr(Qwen3_VisionBlock, "forward", forward)


def bias_in_a_norm(change):
    """In the second layer only."""
    build = Qwen3Attention.__init__

    def init(self, *arguments, prefix, **options):
        build(self, *arguments, prefix=prefix, **options)
        if ".1." in prefix:
            norm = self.k_norm.forward
            self.k_norm.forward = lambda x: norm(x) + torch.linspace(-0.3, 0.3, self.head_dim, dtype=x.dtype)

    change.setattr(Qwen3Attention, "__init__", init)


def sizes_before_pixels(change):
    stock = Qwen3_VisionTransformer.forward
    change.setattr(Qwen3_VisionTransformer, "forward", lambda self, grid_thw, x: stock(self, x, grid_thw))
    call = torch.nn.Module.__call__
    change.setattr(Qwen3_VisionTransformer, "__call__", lambda self, x, grid_thw: call(self, grid_thw, x))


def states_before_positions(change):
    stock = Qwen3Attention.forward
    change.setattr(
        Qwen3Attention, "forward", lambda self, hidden_states, positions: stock(self, positions, hidden_states)
    )


def bytes_with_no_input_norm(change):
    build, stock = Qwen3_VisionTransformer.__init__, Qwen3_VisionTransformer.forward

    def init(self, *arguments, **options):
        build(self, *arguments, **options)
        self.pixel_norm = self._modules.pop("input_norm")

    def forward(self, x, grid_thw):
        vars(self)["input_norm"] = self.pixel_norm
        try:
            return stock(self, x, grid_thw)
        finally:
            del vars(self)["input_norm"]

    change.setattr(Qwen3_VisionTransformer, "__init__", init)
    change.setattr(Qwen3_VisionTransformer, "forward", forward)


def renamed_blocks(change):
    """An attribute of the tower that ours reads."""
    build = Qwen3_VisionBlock.__init__

    def init(self, *arguments, **options):
        build(self, *arguments, **options)
        mlp = self.mlp
        activation = vars(mlp).pop("act_fn", None) or mlp._modules.pop("act_fn")
        mlp.forward = lambda x: mlp.linear_fc2(activation(mlp.linear_fc1(x)))

    change.setattr(Qwen3_VisionBlock, "__init__", init)


def missing_names(change):
    """As if they had moved, and only vLLM's own code had followed them."""

    class WithoutThem(ModuleType):
        def __getattribute__(self, name):
            is_vllms = sys._getframe(1).f_globals["__name__"].startswith("vllm.")
            if name in ("MultiModalBudget", "RotaryEmbedding") and not is_vllms:
                raise AttributeError(name)
            return super().__getattribute__(name)

    for home in ("vllm.multimodal.encoder_budget", "vllm.model_executor.layers.rotary_embedding"):
        change.setattr(import_module(home), "__class__", WithoutThem)


class ChangedHost(OpCounter):
    pass


if "HOST_CHANGES" in os.environ:
    for name in os.environ["HOST_CHANGES"].split(","):
        globals()[name](import_module("pytest").MonkeyPatch())
