"""The start-up comparison and the ranks' agreement, on two ranks with no server."""

import re
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import vllm
import vllm.envs
from safetensors.torch import load_file
from vllm.config import CompilationMode

from tests.soak import changed_hosts, int8
from tests.soak.engine import GRIDS, embed, loaded, outcome_of
from tests.support import tables
from tests.support.groups import error_of
from tests.support.towers import relative_error, stock_embeddings
from vllm_ascend_vit.hosts.vllm import attention, attention_comparison, tower_comparison
from vllm_ascend_vit.models import BUILT_IN_SHAPES
from vllm_ascend_vit.settings import settings

BOTH_OURS = r"INFO vllm-ascend-vit \S+ is on: our tower \(2 rank.*, our mrope \(mrope=\w+\)"


@contextmanager
def changed(*changes, **variables):
    """A variable given as a tuple has a value for each rank."""
    with pytest.MonkeyPatch.context() as change:
        for name, value in variables.items():
            change.setenv(f"VLLM_ASCEND_VIT_{name}", value[dist.get_rank()] if isinstance(value, tuple) else value)
        for make in changes:
            make(change)
        settings.cache_clear()
        try:
            yield
        finally:
            settings.cache_clear()


def log_of(checkpoint, *changes, variables=None, **options):
    with changed(*changes, **variables or {}), loaded(checkpoint, **options) as engine:
        return engine.log


def fill_with_nan(model):
    for weight in model.parameters():
        weight.fill_(torch.nan)


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "bfloat16"},
        {"dtype": "float16"},
        {"quantization": int8.NAME},
        {"load_format": "dummy", "dtype": "float16"},
        {"before_settling": fill_with_nan},
    ],
    ids=["bfloat16", "float16", "int8", "dummy weights", "weights not yet loaded"],
)
def test_rounding_is_no_reason_to_stand_aside(on_two_ranks, checkpoint, options):
    assert re.fullmatch(BOTH_OURS, on_two_ranks(log_of, checkpoint, **options)[0])


def test_nor_is_it_with_trained_weights(on_two_ranks):
    assert re.fullmatch(BOTH_OURS, on_two_ranks(log_of, tables.READER, dtype="bfloat16")[0])


@pytest.mark.parametrize(("dtype", "factor"), [("float32", 0.998), ("bfloat16", 0.85)])
def test_a_small_change_is_seen(on_two_ranks, checkpoint, dtype, factor):
    log, _ = on_two_ranks(log_of, checkpoint, partial(changed_hosts.scaled_branch, factor=factor), dtype=dtype)
    assert "WARNING vllm-ascend-vit keeps the stock tower: ours differs from vLLM's by" in log
    assert "is partly on: stock tower" in log


def test_an_accelerators_audio_lengths_are_offered_in_both_places():
    """vLLM 0.23 takes the device from them, and 0.30 asserts that they are on the host."""
    setup = SimpleNamespace(device=torch.device("meta"), dtype=torch.bfloat16)
    tower = SimpleNamespace(runner=SimpleNamespace(shape=BUILT_IN_SHAPES["qwen3-asr-0.6b"][0]), setup=setup)
    places = [[x.device.type for x in batch.inputs.values()] for batch in tower_comparison._batches(tower, False)]
    assert places == [["meta", "cpu", "cpu"], ["meta", "meta", "meta"]]


def run_with_a_fault_on_rank_1(checkpoint):
    faults = [changed_hosts.renamed_blocks, changed_hosts.bias_in_a_norm] if dist.get_rank() else []
    with changed(*faults), loaded(checkpoint) as engine:
        return outcome_of(engine), [outcome.ours for outcome in engine.model.takeover.outcomes.values()]


def test_a_fault_on_one_rank_sends_all_back_to_stock(on_two_ranks, checkpoint):
    (first, kept), (second, also_kept) = on_two_ranks(run_with_a_fault_on_rank_1, checkpoint)
    assert re.search(r"stock tower: ours raised AttributeError: .*act_fn', on rank 1\n", first.log)
    assert re.search(r"stock mrope: in layer 1 ours differs .*, on rank 1\n", first.log)
    assert kept == also_kept == [False, False]
    for outcome in (first, second):
        assert not outcome.exchanges
        assert relative_error(outcome.embeddings, stock_embeddings(checkpoint, GRIDS)) < 1e-5


def load_real_weights_later(checkpoint, *changes):
    """Whether the tower was ours before and after, and how far it then is from the host's own."""
    with changed(*changes), loaded(checkpoint, load_format="dummy") as (model, *_):
        before = model.takeover.outcomes["tower"].ours
        weights = load_file(checkpoint / "model.safetensors")
        model.load_weights((name, weight) for name, weight in weights.items() if ".visual." in name)
        got = embed(model)
        vars(model.visual).pop("forward", None)
        return before, model.takeover.outcomes["tower"].ours, relative_error(got, embed(model))


@pytest.mark.parametrize("factor", [1, 0.99])
def test_weights_that_replace_dummy_ones_are_compared_again(on_two_ranks, checkpoint, factor):
    change = partial(changed_hosts.scaled_branch, factor=factor)
    for before, after, error in on_two_ranks(load_real_weights_later, checkpoint, change):
        assert (before, after) == (True, factor == 1)
        assert error < 1e-5


def test_required_turns_standing_aside_into_an_error_on_every_rank(on_two_ranks, checkpoint):
    required = {"variables": {"ENABLE": "required"}}
    assert re.fullmatch(BOTH_OURS, on_two_ranks(log_of, checkpoint, **required)[0])

    def refusal():
        with pytest.raises(RuntimeError) as error:
            log_of(checkpoint, changed_hosts.scaled_branch, **required)
        return str(error.value)

    for message in on_two_ranks(refusal):
        assert message.startswith("VLLM_ASCEND_VIT_ENABLE is required, but vllm-ascend-vit would keep the stock tower")


def test_an_untested_release_runs_and_says_so(on_two_ranks, checkpoint):
    log, _ = on_two_ranks(log_of, checkpoint, lambda change: change.setattr(vllm, "__version__", "0.99.0"))
    assert re.fullmatch(rf"WARNING vllm-ascend-vit: vLLM 0.99.0 is untested.*\n{BOTH_OURS}", log)


def slow_at(tokens):
    """On a clock that nothing else moves."""

    def make(change):
        mrope, now = attention.mrope, [0.0]

        def slow(positions, *arguments, **options):
            now[0] += 0.1 * (positions.shape[-1] == tokens and dist.get_rank() == 1)
            return mrope(positions, *arguments, **options)

        change.setattr(attention, "mrope", slow)
        change.setattr(attention_comparison, "perf_counter", lambda: now[0])

    return make


def mrope_decision(checkpoint, *changes, pin="", inductor=False):
    """The log, whether any layer was changed, and vLLM's key for compiled graphs."""

    def compile_with_inductor(model):
        compilation = vllm.config.get_current_vllm_config().compilation_config
        compilation.mode, compilation.backend = CompilationMode.VLLM_COMPILE, "inductor"

    options = {"before_settling": compile_with_inductor} if inductor else {}
    with changed(*changes, KERNELS=pin, ENABLE="required"), loaded(checkpoint, **options) as (model, _, log):
        fused = any(hasattr(module, "mrope_variant") for module in model.modules())
        return log, fused, vllm.envs.compile_factors()["VLLM_ASCEND_VIT_FUSED_MROPE"]


@pytest.mark.parametrize(
    ("changes", "options", "said"),
    [
        ([], {"pin": "mrope=stock"}, "stock mrope (pinned)"),
        ([slow_at(1)], {}, "stock mrope (faster at 1 token(s)"),
        ([slow_at(384)], {}, "stock mrope (faster at 384 token(s)"),
        ([slow_at(1)], {"pin": "mrope=cpp"}, "our mrope (mrope=cpp)"),
        ([], {"inductor": True}, "stock mrope (Inductor"),
    ],
    ids=["pinned", "slower at decode", "slower at prefill", "ours pinned", "Inductor"],
)
def test_stocks_mrope_is_a_candidate(on_two_ranks, checkpoint, changes, options, said):
    decisions = on_two_ranks(mrope_decision, checkpoint, *changes, **options)
    assert said in decisions[0][0]
    assert "WARNING" not in decisions[0][0]
    assert [decision[1:] for decision in decisions] == [(said.startswith("our"),) * 2] * 2


@pytest.mark.parametrize(
    ("name", "values"),
    [("SP_MIN_TOKENS", ("16", "")), ("ENABLE", ("1", "required")), ("KERNELS", ("mrope=stock", ""))],
)
def test_ranks_that_differ_in_a_setting_get_an_error(on_two_ranks, checkpoint, name, values):
    for error in on_two_ranks(error_of, log_of, checkpoint, variables={name: values}):
        assert f"the ranks differ in VLLM_ASCEND_VIT_{name}: rank 0 has" in error


def test_a_rank_with_the_plugin_off_is_missed(on_two_ranks, checkpoint):
    """It makes no call of ours at all. This is the last test, since it leaves the ranks out of step."""

    def load_on_rank_0():
        return dist.get_rank() or error_of(log_of, checkpoint, cpu_distributed_timeout_seconds=1)

    on_two_ranks(log_of, checkpoint)  # makes the groups
    assert "rank(s) [1] did not load vllm-ascend-vit for this model within 1 s" in on_two_ranks(load_on_rank_0)[0]
