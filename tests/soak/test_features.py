"""vLLM's features that bear on the tower, on two ranks with no server: it is right, or we stand aside and say why."""

import shutil

import pytest
import torch.distributed as dist
import vllm
from vllm.distributed import get_tp_group
from vllm.model_executor.model_loader import ShardedStateLoader
from vllm.model_executor.models.utils import StageMissingLayer

from tests.soak import int8
from tests.soak.engine import GRIDS, compact_beside_full, embed, loaded, outcome_of
from tests.support.towers import pixels_for, relative_error, stock_embeddings

ROUNDING = 1e-5
TOWER_LORA = {"enable_lora": True, "enable_tower_connector_lora": True}
OURS = {
    "defaults": {},
    "data mode": {"mm_encoder_tp_mode": "data"},
    "encoder only": {"mm_encoder_only": True},
    "language LoRA": {"enable_lora": True},
    "CPU offload": {"cpu_offload_gb": 1},
    "no videos": {"limit_mm_per_prompt": {"video": 0}},
    "embedding model": {"runner": "pooling", "convert": "embed"},
}
STOCK = {
    "tower LoRA": TOWER_LORA,
    "encoder graphs": {"compilation_config": {"cudagraph_mm_encoder": True}},
    "compile_mm_encoder": {"compilation_config": {"compile_mm_encoder": True}},
}


def run(checkpoint, **options):
    with loaded(checkpoint, **options) as engine:
        return outcome_of(engine)


def assert_ours(outcomes, expected):
    assert "our tower (2 rank" in outcomes[0].log
    for outcome in outcomes:
        assert outcome.exchanges
        assert relative_error(outcome.embeddings, expected) < ROUNDING


def assert_stock(outcomes, expected, reason):
    assert f"stock tower ({reason}" in outcomes[0].log
    for outcome in outcomes:
        assert not outcome.exchanges
        assert relative_error(outcome.embeddings, expected) < ROUNDING


@pytest.fixture(scope="module")
def expected(checkpoint):
    return stock_embeddings(checkpoint, GRIDS)


@pytest.mark.parametrize("feature", OURS)
def test_our_tower_is_right(on_two_ranks, checkpoint, expected, feature):
    assert_ours(on_two_ranks(run, checkpoint, **OURS[feature]), expected)


@pytest.mark.parametrize("reason", STOCK)
def test_we_stand_aside(on_two_ranks, checkpoint, expected, reason):
    assert_stock(on_two_ranks(run, checkpoint, **STOCK[reason]), expected, reason)


def run_compact(checkpoint, touches_pixels=False, **options):
    def copy_pixels(model):
        parse = model._parse_and_validate_video_input
        model._parse_and_validate_video_input = lambda pixel_values_videos, **rest: parse(
            pixel_values_videos=pixel_values_videos.clone(), **rest
        )

    with loaded(checkpoint, before_settling=copy_pixels if touches_pixels else id, **options) as engine:
        return compact_beside_full(engine.model)


@pytest.mark.parametrize(
    ("options", "patches"),
    [({}, (24, 48)), ({"mm_encoder_only": True}, (24, 48)), ({"touches_pixels": True}, (48, 48)), (TOWER_LORA, (0, 0))],
    ids=["our tower", "encoder only", "a model that reads the pixels first", "stock tower"],
)
def test_compact_patches_give_what_full_ones_give(on_two_ranks, checkpoint, options, patches):
    for (got, ran), (wanted, ran_in_full) in on_two_ranks(run_compact, checkpoint, **options):
        assert relative_error(got, wanted) < ROUNDING
        assert (ran, ran_in_full) == patches


def test_a_classifier_gets_our_tower(on_two_ranks, checkpoint, expected):
    head = {"classifier_from_token": ["n", "y"], "method": "from_2_way_softmax"}
    options = {"runner": "pooling", "convert": "classify", "hf_overrides": {"text_config": head, **head}}
    assert_ours(on_two_ranks(run, checkpoint, **options), expected)


def run_offloaded(checkpoint):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_WEIGHT_OFFLOADING_DISABLE_UVA", "1")
        return run(checkpoint, cpu_offload_gb=1)


def test_cpu_offload_without_uva_keeps_the_tower_that_it_wraps(on_two_ranks, checkpoint, expected):
    outcomes = on_two_ranks(run_offloaded, checkpoint)
    if vllm.__version__.startswith("0.23."):  # offloads only the language model
        assert_ours(outcomes, expected)
    else:
        assert_stock(outcomes, expected, "CPU offload")


def without_tower(checkpoint, **options):
    with loaded(checkpoint, **options) as engine:
        return engine.log, isinstance(engine.model.visual, StageMissingLayer)


@pytest.mark.parametrize("options", [{"limit_mm_per_prompt": {"image": 0, "video": 0}}, {"language_model_only": True}])
def test_limits_of_zero_build_no_tower_and_keep_our_mrope(on_two_ranks, checkpoint, options):
    (log, missing), _ = on_two_ranks(without_tower, checkpoint, **options)
    assert missing
    assert "stock tower (its inputs are turned off), our mrope" in log


def run_quantised(checkpoint):
    """Also what vLLM's forward pass makes of the same layers."""
    with loaded(checkpoint, quantization=int8.NAME) as engine:
        visual = engine.model.visual
        return outcome_of(engine), type(visual).forward(visual, pixels_for(GRIDS), GRIDS)


def test_a_quantised_tower_runs_its_own_layers(on_two_ranks, checkpoint, expected):
    outcomes, (stock, _) = zip(*on_two_ranks(run_quantised, checkpoint), strict=True)
    quantisation_error = relative_error(stock, expected)
    assert quantisation_error > 100 * ROUNDING
    assert "our tower (2 rank" in outcomes[0].log
    for outcome in outcomes:
        assert outcome.exchanges
        # Rounding moves a few activations to the next integer, and each of those moves others.
        assert relative_error(outcome.embeddings, stock) < quantisation_error
        assert relative_error(outcome.embeddings, expected) < 1.1 * quantisation_error


def save_and_load_each_rank(checkpoint, folder, saving, loading):
    with loaded(checkpoint, **saving) as engine:
        ShardedStateLoader.save_model(engine.model, str(folder))
    return run(folder, load_format="sharded_state", **loading)


@pytest.fixture
def weightless(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))


def test_a_checkpoint_of_slices_keeps_the_stock_tower(on_two_ranks, checkpoint, weightless, expected):
    outcomes = on_two_ranks(save_and_load_each_rank, checkpoint, weightless, saving=TOWER_LORA, loading={})
    assert_stock(outcomes, expected, "a sharded_state checkpoint")


def test_a_checkpoint_that_we_saved_loads_in_data_mode(on_two_ranks, checkpoint, weightless, expected):
    outcomes = on_two_ranks(save_and_load_each_rank, checkpoint, weightless, saving={}, loading=OURS["data mode"])
    assert_ours(outcomes, expected)


def run_after_sleep(checkpoint):
    """What vllm-ascend does to the group when it sleeps with `enable_sleep_mode_extra_cleanup`, and wakes."""
    with loaded(checkpoint) as engine:
        embed(engine.model)
        group = get_tp_group()
        dist.destroy_process_group(group.device_group)
        group.device_group = group.device_communicator.device_group = dist.new_group(group.ranks)
        return outcome_of(engine)


def test_the_tower_follows_a_group_that_is_made_again(on_two_ranks, checkpoint, expected):
    assert_ours(on_two_ranks(run_after_sleep, checkpoint), expected)
