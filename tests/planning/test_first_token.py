import re

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from tests.support.checkpoints import EXPERTS, TEXT
from vllm_ascend_vit.models import BUILT_IN_SHAPES, LANGUAGE_MODELS
from vllm_ascend_vit.planning.cost import CostModel
from vllm_ascend_vit.planning.first_token import HOST_TIMES, LanguageModel
from vllm_ascend_vit.planning.profile import BUILT_IN_PROFILES
from vllm_ascend_vit.planning.shape import VisionShape

SHAPE = BUILT_IN_SHAPES["qwen3-vl-8b"][0]


def test_every_built_in_model_that_takes_pictures_has_a_language_model_of_its_width():
    widths = {name: tower.out_size for name, (tower, *_) in BUILT_IN_SHAPES.items() if isinstance(tower, VisionShape)}
    assert {name: one.width for name, one in LANGUAGE_MODELS.items()} == widths


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_a_token_meets_about_the_weights_that_the_name_says(name):
    """A name also counts the embeddings, and the tower."""
    billions = float(re.search(r"([\d.]+)b$", name)[1])
    assert 0.45 < LANGUAGE_MODELS[name].weights_per_token / 1e9 / billions < 1


@pytest.mark.parametrize(("name", "config"), [("qwen3.5-9b", "Qwen3_5"), ("qwen3.5-35b-a3b", "Qwen3_5Moe")])
def test_transformers_defaults_are_these_models(name, config):
    assert LanguageModel.from_config(getattr(transformers, f"{config}TextConfig")()) == LANGUAGE_MODELS[name]


@pytest.mark.parametrize("moe", [False, True])
@torch.no_grad()
def test_the_linear_arithmetic_is_that_of_transformers_model(moe):
    kind, fields = ("Qwen3VLMoe", TEXT | EXPERTS) if moe else ("Qwen3VL", TEXT)
    config = getattr(transformers, f"{kind}TextConfig")(**fields, vocab_size=10, experts_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        getattr(transformers, f"{kind}TextModel")(config)(torch.arange(10)[None])
    counted = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    assert 2 * 10 * LanguageModel.from_config(config).weights_per_token == pytest.approx(counted, rel=0.01)  # routers


def test_a_prefill_is_bound_by_arithmetic_on_one_rank_and_adds_links_on_several():
    profile, text, tokens = BUILT_IN_PROFILES["910b"], LANGUAGE_MODELS["qwen3-vl-8b"], 2040
    one, two = (text.prefill_seconds(tokens, CostModel(SHAPE, profile, ranks, 2)) for ranks in (1, 2))
    arithmetic, links = 2 * tokens * 6.95e9 / 328e12, 2 * 36 * tokens * 4096 * 2 / 19e9
    assert arithmetic < one < 1.25 * arithmetic
    assert two == pytest.approx(one / 2 + links, rel=0.1)


@pytest.mark.parametrize("host", HOST_TIMES.values(), ids=map("-".join, HOST_TIMES))
def test_the_hosts_time_passes_through_what_was_measured(host):
    batches = [[], [(1, 30, 40)] * 16, [(1, 68, 120)], [(1, 188, 252)], [(host.video_pictures // 2, 44, 80)]]
    assert [host.seconds(grids, SHAPE) for grids in batches] == pytest.approx(host[:5])
