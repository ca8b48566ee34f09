"""vLLM's real config, loader and model classes on two ranks, with no server: when the stock path stays, and why."""

import os
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from vllm.config import CUDAGraphMode
from vllm.forward_context import set_forward_context

from tests.soak.engine import loaded
from tests.support.checkpoints import random_checkpoint
from vllm_ascend_vit.settings import settings
from vllm_ascend_vit.tools.ranks import RankPool

SETTING = "VLLM_ASCEND_VIT_SP_MIN_TOKENS"


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return random_checkpoint(tmp_path_factory.mktemp("moe"), moe=True)


@pytest.fixture(scope="module")
def on_two_ranks():
    """Each rank's `function(engine)`, for a model loaded with this setting and these engine arguments."""

    def on_rank(rank, function, checkpoint, setting, options):
        import_module("vllm_cpu_stand_in.experts")  # as its worker would
        os.environ[SETTING] = setting
        settings.cache_clear()
        with loaded(checkpoint, **options) as engine:
            return function(engine)

    with RankPool(2, "cpu") as pool:
        yield lambda function, checkpoint, setting, **options: pool.run(on_rank, function, checkpoint, setting, options)


def is_routed(engine):
    return hasattr(engine.model.language_model.model, "step_router")


def log_and_routing(engine):
    return engine.log, is_routed(engine)


def test_unset_it_changes_nothing_and_is_not_mentioned(on_two_ranks, moe):
    (log, routed), _ = on_two_ranks(log_and_routing, moe, "")
    assert "our tower" in log
    assert "prefill" not in log
    assert not routed


def test_it_adds_no_module_or_weight(on_two_ranks, moe):
    def names(engine):
        return is_routed(engine), [name for name, _ in engine.model.named_modules(remove_duplicate=False)]

    (was_routed, before), (routed, after) = (on_two_ranks(names, moe, value)[0] for value in ("", "16"))
    assert (was_routed, routed) == (False, True)
    assert before == after


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"enable_expert_parallel": True}, "experts"),
        ({"max_num_batched_tokens": 256, "max_num_seqs": 8}, "steps of 512 tokens, but max_num_batched_tokens is 256"),
    ],
)
def test_the_start_up_line_gives_the_reason(on_two_ranks, moe, options, reason):
    (log, routed), _ = on_two_ranks(log_and_routing, moe, "512", **options)
    assert reason in log.partition("stock prefill (no sequence parallelism: ")[2]
    assert "our tower" in log
    assert not routed


class SequenceRowParallelOp:
    """What vllm-ascend 0.23 hangs on a layer when FlashComm is on."""


def _set(path, value):
    """These need more ranks, another model or another device to start with, so they are set on a built model."""

    def change(patch, config, decoder):
        *parents, name = path.split(".")
        owner = SimpleNamespace(config=config, layer=decoder.layers[-1])
        for parent in parents:
            owner = getattr(owner, parent)
        patch.setattr(owner, name, value, raising=name not in ("enable_sp", "custom_op"))

    return change


def _own_layer_class(patch, config, decoder):
    layer = decoder.layers[0]
    patch.setattr(layer, "__class__", type("ScaledLayer", (type(layer),), {"forward": lambda self: None}))


def _speculation(method):
    return _set("config.speculative_config", SimpleNamespace(method=method, num_speculative_tokens=2))


CHANGES = {
    "one tensor-parallel rank": _set("config.parallel_config.tensor_parallel_size", 1),
    "enable_sp, is on": _set("config.compilation_config.pass_config.enable_sp", True),
    "vllm-ascend sums language_model.model.layers.2.self_attn.o_proj in its own way (SequenceRowParallelOp)": _set(
        "layer.self_attn.o_proj.custom_op", SequenceRowParallelOp()
    ),
    "pipeline stages": _set("config.parallel_config.pipeline_parallel_size", 2),
    "context parallelism": _set("config.parallel_config.prefill_context_parallel_size", 2),
    "data parallelism": _set("config.parallel_config.data_parallel_size", 2),
    "micro-batches": _set("config.parallel_config.enable_dbo", True),
    "a drafter (eagle3)": _speculation("eagle3"),
    "compilation mode 1": _set("config.compilation_config.mode", 1),
    "VLLM_BATCH_INVARIANT": lambda patch, config, decoder: patch.setenv("VLLM_BATCH_INVARIANT", "1"),
    "o_proj does not end in an all-reduce": _set("layer.self_attn.o_proj.reduce_results", False),
    "to offload weights": lambda patch, config, decoder: patch.setitem(vars(decoder.layers[0]), "forward", print),
    "Identity does not add the residual": _set("layer.input_layernorm", torch.nn.Identity()),
    "ScaledLayer has a forward pass of its own": _own_layer_class,
}


def decide_after(engine, change, min_tokens=16):
    from vllm_ascend_vit.hosts.vllm.sequence_parallel import shard_long_steps

    with pytest.MonkeyPatch.context() as patch:
        change(patch, engine.config, engine.model.language_model.model)
        return shard_long_steps(engine.model, engine.config, min_tokens)


@pytest.fixture(scope="module")
def decisions(on_two_ranks, moe):
    """Each rank's decision after each change, all on one model."""

    def decide(engine):
        return {reason: (*decide_after(engine, change), is_routed(engine)) for reason, change in CHANGES.items()}

    return on_two_ranks(decide, moe, "")


@pytest.mark.parametrize("reason", CHANGES)
def test_a_feature_that_it_cannot_keep_right_is_named(decisions, reason):
    for ours, detail, routed in (on_rank[reason] for on_rank in decisions):
        assert reason in detail
        assert not ours
        assert not routed


def sharded_steps(engine, steps):
    """Which of these (tokens, attention metadata) steps shard. The layers are taken out of both paths."""
    decoder = engine.model.language_model.model
    router, taken = decoder.step_router, []
    router._sharded = lambda *_: taken.append(True)
    for tokens, metadata in steps:
        with set_forward_context({decoder.layers[0].self_attn.attn.layer_name: metadata}, engine.config):
            router(lambda *_: taken.append(False), decoder, None, torch.arange(tokens))
    return taken


def test_steps_that_replay_a_captured_graph_keep_the_stock_path(on_two_ranks, moe):
    def capture(patch, config, decoder):
        config.compilation_config.cudagraph_mode = CUDAGraphMode.PIECEWISE
        config.compilation_config.cudagraph_capture_sizes = [1, 8, 64]

    def decide(engine):
        _, detail = decide_after(engine, capture)
        return detail, sharded_steps(engine, [(n, SimpleNamespace(max_query_len=n)) for n in (16, 64, 65)])

    (detail, sharded), _ = on_two_ranks(decide, moe, "")
    assert detail.endswith("in steps of 65 tokens or more, since shorter ones replay captured graphs")
    assert sharded == [False, False, True]


def test_checking_drafted_tokens_counts_as_decoding(on_two_ranks, moe):
    batches = [{"max_query_len": 3}, {"max_query_len": 4}, {"num_prefills": 0}, {"num_prefills": 1}]

    def decide(engine):
        decide_after(engine, _speculation("ngram"))
        return sharded_steps(engine, [(64, SimpleNamespace(**batch)) for batch in batches])

    assert on_two_ranks(decide, moe, "")[0] == [False, True, False, True]


def test_unset_it_leaves_text_only_models_as_vllm_registered_them():
    from vllm.model_executor.models.registry import ModelRegistry
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    for name in ("LlamaForCausalLM", "Qwen3ForCausalLM"):
        assert type(ModelRegistry.models[name]).__module__.startswith("vllm.")
