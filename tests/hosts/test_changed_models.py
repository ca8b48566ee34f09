"""`accelerate` gives the model's own result, whatever is done to the model before or after it."""

import io
from contextlib import ExitStack
from copy import deepcopy
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.utils.parametrize import register_parametrization
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from tests.support.observers import Observer
from vllm_ascend_vit import VisionTower, accelerate
from vllm_ascend_vit.hosts.transformers.config import load_class
from vllm_ascend_vit.models import MODEL_TYPES
from vllm_ascend_vit.models.family import AUDIO, VISION

SEEING = {
    "depth": 3,
    "hidden_size": 32,
    "num_heads": 2,
    "intermediate_size": 48,
    "out_hidden_size": 16,
    "patch_size": 2,
}
HEARING = {"encoder_layers": 3, "d_model": 32, "encoder_attention_heads": 2, "encoder_ffn_dim": 48, "output_dim": 16}
TOWERS = {
    "Qwen3-VL": ("qwen3_vl", VISION, SEEING | {"deepstack_visual_indexes": [1], "num_position_embeddings": 16}),
    "Qwen3.5": ("qwen3_5", VISION, SEEING | {"num_position_embeddings": 16}),
    "Qwen2.5-VL": ("qwen2_5_vl", VISION, SEEING | {"fullatt_block_indexes": [1], "window_size": 8}),
    "Omni vision": (
        "qwen3_omni_moe",
        VISION,
        SEEING | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
    ),
    "Omni audio": (
        "qwen3_omni_moe",
        AUDIO,
        HEARING | {"num_mel_bins": 16, "downsample_hidden_size": 4, "n_window": 50},
    ),
}


@cache
def _built(name):
    family, which, fields = TOWERS[name]
    kind = load_class(MODEL_TYPES[family], MODEL_TYPES[family].towers[which])
    torch.manual_seed(0)
    tower = kind._from_config(kind.config_class(**fields)).eval().requires_grad_(False)
    for weight in tower.parameters():
        weight.normal_(std=weight[0].numel() ** -0.5)
    return tower


def tiny(name="Qwen3-VL"):
    return deepcopy(_built(name))


def inputs_for(tower, seed=0):
    generator = torch.Generator().manual_seed(seed)
    if hasattr(tower, "layers"):
        return torch.randn(16, 130, generator=generator), torch.tensor([130])
    return torch.randn(40, 24, generator=generator), torch.tensor([(1, 4, 6), (2, 2, 4)])


def run(tower, **options):
    """The output's tensors, and whether our forward pass made them."""
    values, sizes = inputs_for(tower)
    torch.manual_seed(0)
    with Observer() as observer:
        output = tower(values.to(tower.dtype), sizes, **options)
    if not isinstance(output, tuple):
        output = [output.last_hidden_state, output.get("pooler_output", output.last_hidden_state), *output[2:]]
    return tree_leaves(output), "aten::index_copy_" in observer.ops


def assert_close(got, wanted):
    torch.testing.assert_close(got, wanted, atol=2e-4, rtol=1e-4)


def parts(tower):
    if hasattr(tower, "layers"):
        first = tower.layers[0]
        return SimpleNamespace(
            blocks=tower.layers, attention=first.self_attn, mlp=first, act="activation_fn", norm="final_layer_norm"
        )
    first = tower.blocks[0]
    return SimpleNamespace(blocks=tower.blocks, attention=first.attn, mlp=first.mlp, act="act_fn", norm="norm2")


def first_linear(tower):
    return next(module for module in parts(tower).attention.children() if isinstance(module, nn.Linear))


def halved(output):
    return tuple(map(halved, output)) if isinstance(output, tuple) else output / 2


class Wrapper(nn.Module):
    """As an adapter library's: it holds the layer, and adds to its result."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *arguments, **options):
        return halved(self.inner(*arguments, **options))


def halve_forward(module):
    forward = module.forward
    module.forward = lambda *arguments, **options: halved(forward(*arguments, **options))


def patch_the_class(tower, stack):
    kind = type(parts(tower).attention)
    forward = kind.forward
    stack.enter_context(patch.object(kind, "forward", lambda *given, **options: forward(*given, **options) / 2))


def use_another_attention(tower, stack):
    AttentionInterface.register(
        "halving", lambda *given, **options: (sdpa_attention_forward(*given, **options)[0] / 2, None)
    )
    tower.config._attn_implementation = "halving"


def train_with_dropout(tower, stack):
    parts(tower).attention.attention_dropout = 0.5
    tower.train()


def wrap_a_projection(tower, stack):
    attention = parts(tower).attention
    name = "qkv" if hasattr(attention, "qkv") else "v_proj"
    setattr(attention, name, Wrapper(getattr(attention, name)))


CHANGES = {
    "last block removed": lambda tower, _: parts(tower).blocks.pop(-1),
    "first block removed": lambda tower, _: parts(tower).blocks.pop(0),
    "block added": lambda tower, _: parts(tower).blocks.append(parts(tower).blocks[0]),
    "block wrapped": lambda tower, _: parts(tower).blocks.__setitem__(1, Wrapper(parts(tower).blocks[1])),
    "projection wrapped": wrap_a_projection,
    "block's forward": lambda tower, _: halve_forward(parts(tower).blocks[1]),
    "class's forward": patch_the_class,
    "activation": lambda tower, _: setattr(parts(tower).mlp, parts(tower).act, nn.ReLU()),
    "norm": lambda tower, _: setattr(parts(tower).blocks[0], parts(tower).norm, nn.Identity()),
    "scale": lambda tower, _: setattr(parts(tower).attention, "scaling", 2.0),
    "parametrisation": lambda tower, _: register_parametrization(first_linear(tower), "weight", nn.Tanh()),
    "attention function": use_another_attention,
    "dropout": train_with_dropout,
    "autocast": lambda _, stack: stack.enter_context(torch.autocast("cpu", torch.bfloat16)),
    "float64": lambda tower, _: tower.double(),
    "global hook": lambda _, stack: stack.enter_context(
        register_module_forward_hook(
            lambda module, _, out: halved(out) if "Attention" in type(module).__name__ else out
        )
    ),
    "global pre-hook": lambda _, stack: stack.enter_context(
        register_module_forward_pre_hook(
            lambda module, given: (given[0].flip(0),) if type(module) is nn.Linear else None
        )
    ),
}


@pytest.mark.parametrize("before", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["Qwen3-VL", "Qwen2.5-VL", "Omni audio"])
def test_a_changed_tower_gives_its_own_result(name, change, before):
    with ExitStack() as stack:
        stock = tiny(name)
        CHANGES[change](stock, stack)
        wanted, _ = run(stock)
    assert not torch.equal(wanted[1].double(), run(tiny(name))[0][1].double())
    with ExitStack() as stack:
        ours = tiny(name)
        if not before:
            assert run(accelerate(ours))[1]
        CHANGES[change](ours, stack)
        assert_close(run(accelerate(ours) if before else ours)[0], wanted)


@pytest.mark.parametrize("name", TOWERS)
def test_a_hook_on_any_module_sees_the_whole_batch(name):
    def seen_in(tower, part):
        seen = []
        with tower.get_submodule(part).register_forward_hook(lambda _, __, output: seen.append(output)):
            tower(*inputs_for(tower))
        return seen

    stock, ours = tiny(name), accelerate(tiny(name))
    for part, _ in list(stock.named_modules())[1:]:
        torch.testing.assert_close(seen_in(ours, part), seen_in(stock, part), atol=0, rtol=0)
    assert run(ours)[1]


def test_other_rotary_positions_and_frequencies_are_honoured():
    stock, ours = tiny(), accelerate(tiny())
    given = {"position_ids": torch.zeros(40, 2, dtype=torch.long)}
    assert_close(run(ours, **given)[0], run(stock, **given)[0])
    for tower in (stock, ours):
        next(buffer for name, buffer in tower.named_buffers() if name.endswith(".inv_freq")).data.mul_(3)
    assert_close(run(ours)[0], run(stock)[0])


def swap_blocks(tower):
    blocks = parts(tower).blocks
    blocks[0], blocks[2] = deepcopy(blocks[2]), blocks[1]


def scale_the_output(_, __, output):
    output.last_hidden_state = output.last_hidden_state * 2
    output.pooler_output = output.last_hidden_state


HARMLESS = {
    "nothing": lambda tower: None,
    "blocks swapped": swap_blocks,
    "a hook on the tower": lambda tower: tower.register_forward_hook(scale_the_output),
    "training": lambda tower: tower.train(),
    "eager attention": lambda tower: setattr(tower.config, "_attn_implementation", "eager"),
    "hidden states asked for once": lambda tower: tower(*inputs_for(tower), output_hidden_states=True),
}


@pytest.mark.parametrize("change", HARMLESS)
@pytest.mark.parametrize("name", TOWERS)
def test_ours_still_runs_where_it_computes_the_same(name, change, caplog):
    stock, ours = tiny(name), accelerate(accelerate(tiny(name)))
    for tower in (stock, ours):
        HARMLESS[change](tower)
    got, was_ours = run(ours)
    assert was_ours, caplog.text
    assert_close(got, run(stock)[0])


@pytest.mark.parametrize("name", TOWERS)
def test_ours_still_runs_after_a_cast(name):
    got, was_ours = run(accelerate(tiny(name)).bfloat16())
    assert was_ours
    assert got[1].dtype == torch.bfloat16


@pytest.mark.parametrize("before", [True, False], ids=["before", "after"])
def test_a_wrapper_on_the_towers_own_forward_is_kept(before):
    tower = tiny() if before else accelerate(tiny())
    forward = tower.forward
    tower.forward = lambda values, sizes: forward(values / 2, sizes)
    values, sizes = inputs_for(tower)
    got = (accelerate(tower) if before else tower)(values, sizes)
    assert_close(got.pooler_output, tiny()(values / 2, sizes).pooler_output)


def test_the_reason_is_logged_once(caplog):
    tower = accelerate(tiny())
    tower.blocks[1].attn.register_forward_hook(lambda *_: None)
    run(tower), run(tower)
    assert caplog.messages == ["vllm-ascend-vit leaves Qwen3VLVisionModel to transformers: blocks.1.attn has a hook"]


@pytest.mark.parametrize("change", ["last block removed", "block added"])
def test_a_tower_that_cannot_give_way_refuses_blocks_that_its_configuration_lacks(change):
    visual = tiny()
    CHANGES[change](visual, None)
    with pytest.raises(ValueError, match=r"the tower has [24] blocks, but its configuration reads blocks \[1, 2\]"):
        VisionTower(visual)(*inputs_for(visual))


def test_it_compiles_before_its_first_call():
    tower = accelerate(tiny())
    values, _ = inputs_for(tower)
    grids = torch.tensor([(1, 2, 20)])  # a size that is in no cache
    got = torch.compile(lambda x: tower(x + 1, grids).pooler_output * 2, backend="aot_eager")(values)
    assert_close(got, tiny()(values + 1, grids).pooler_output * 2)
    assert torch.empty(0).device.type == "cpu"


def copies_on(group, name):
    tower = accelerate(tiny(name), group)
    run(tower)
    torch.save(tower, saved := io.BytesIO())
    saved.seek(0)
    loaded, copied = torch.load(saved, weights_only=False), deepcopy(tower)
    first_linear(tower).weight.zero_()
    results = []
    for one in (loaded, copied):
        with Observer() as observer:
            results.append((*run(one), bool(observer.messages)))
    return results


@pytest.mark.parametrize("name", ["Qwen3-VL", "Omni audio"])
def test_a_copy_keeps_the_ranks_and_a_saved_model_runs_on_one(groups, name):
    for loaded, copied in groups.run(2, copies_on, name):
        assert (loaded[1:], copied[1:]) == ((True, False), (True, True))
        assert_close([loaded[0], copied[0]], [run(tiny(name))[0]] * 2)


def test_a_saved_model_follows_the_settings_of_the_process_that_loads_it(set_settings, caplog):
    torch.save(accelerate(tiny()), saved := io.BytesIO())
    set_settings(LOG_PLANS="1")
    with caplog.at_level("INFO", "vllm_ascend_vit"):
        run(torch.load(io.BytesIO(saved.getvalue()), weights_only=False))
    assert "rank 0 of 1 ran" in caplog.text


def change_one_rank(group, change):
    tower = accelerate(tiny(), group)
    with ExitStack() as stack:
        if group.rank() == 1 and change == "hook":
            stack.enter_context(tower.blocks[0].register_forward_hook(lambda *_: None))
        elif group.rank() == 1:
            stack.callback(tower.requires_grad_().requires_grad_, False)
        first, was_ours = run(tower)
    return ([x.detach() for x in first], was_ours), run(tower)


@pytest.mark.parametrize("change", ["hook", "gradients"])
def test_if_one_rank_needs_transformers_all_use_it(groups, change):
    wanted, _ = run(tiny())
    for (first, first_was_ours), (second, second_was_ours) in groups.run(3, change_one_rank, change):
        assert (first_was_ours, second_was_ours) == (False, True)
        assert_close([first, second], [wanted] * 2)
