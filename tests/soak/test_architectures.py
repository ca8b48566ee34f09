"""vLLM's other Qwen classes on the same towers: each real class on two ranks, with only a tower of random weights."""

import json

import pytest
import torch
import transformers

from tests.soak.engine import loaded, randomise
from tests.support.checkpoints import random_checkpoint
from tests.support.families import family_checkpoint
from tests.support.observers import Observer
from tests.support.towers import relative_error

QWEN4 = {"num_hidden_layers": 4, "hidden_size": 128, "output_gate_type": "sigmoid"}
SLOTS = {
    "attention": {"full_attention": "block_bidirectional", "linear_attention": "causal"},
    "readout": "slot_lm",
    "n_slots": 4,
}


def as_qwen4(model_type):
    def change(config):
        vision = {name: value for name, value in config["vision_config"].items() if name != "model_type"}
        ids = {name: value for name, value in config.items() if name.endswith("token_id")}
        return transformers.AutoConfig.for_model(model_type, text_config=QWEN4, vision_config=vision, **ids).to_dict()

    return change


def as_qwen2_5_omni(config):
    vision = {name: value for name, value in config["thinker_config"]["vision_config"].items() if name != "model_type"}
    vision |= {"fullatt_block_indexes": [1], "hidden_act": "silu", "deepstack_visual_indexes": None}
    text = {"hidden_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 1}
    thinker = {"vision_config": vision, "text_config": text, "audio_config": {"encoder_layers": 1}}
    return transformers.Qwen2_5OmniConfig(thinker_config=thinker, enable_audio_output=False).to_dict()


# For each architecture: the family whose checkpoint it starts from, and a change to its configuration.
CASES = {
    "Qwen4ExpForConditionalGeneration": ("qwen3_5", as_qwen4("qwen4_exp")),
    "Qwen4MoeForConditionalGeneration": ("qwen3_5", as_qwen4("qwen4_moe")),
    "Qwen3_5ForSlotDecision": ("qwen3_5", lambda config: config | {"modeling_overrides": SLOTS}),
    "ColQwen3_5": ("qwen3_5", lambda config: config | {"embed_dim": 32, "retrieval_attention_contract": "causal"}),
    "ColQwen3": ("qwen3_vl", lambda config: config | {"embed_dim": 32}),
    "Qwen3VLNemotronEmbedModel": ("qwen3_vl", dict),
    "Qwen2_5OmniForConditionalGeneration": ("qwen3_omni_moe", as_qwen2_5_omni),
    "Qwen3ASRRealtimeGeneration": ("qwen3_asr", dict),
    "Qwen3ASRForcedAlignerForTokenClassification": ("qwen3_asr", dict),
}


def run_the_tower(checkpoint, dtype):
    options = {"mm_encoder_only": True, "load_format": "dummy", "dtype": dtype}
    with loaded(checkpoint, before_settling=randomise, **options) as (model, _, log):
        (tower,) = model.takeover.towers.values()
        grids = [(230, 230)] if tower.name == "audio encoder" else [(1, 12, 10)]
        values = torch.randn(tower.runner.shape.input_size(grids), generator=torch.Generator().manual_seed(0))
        sizes = [torch.tensor([230]), torch.tensor([30])] if tower.name == "audio encoder" else [torch.tensor(grids)]
        with Observer() as observer:
            ours = tower.module(values, *sizes)
        stock = type(tower.module).forward(tower.module, values, *sizes)
        return log, len(observer.exchanges()), relative_error(ours, stock)


@pytest.mark.parametrize("architecture", CASES)
def test_its_tower_is_ours_and_matches_its_own(on_two_ranks, tmp_path, architecture):
    family, change = CASES[architecture]
    file = (
        random_checkpoint(tmp_path) if family == "qwen3_vl" else family_checkpoint(tmp_path, family)
    ) / "config.json"
    file.write_text(json.dumps(change(json.loads(file.read_text())) | {"architectures": [architecture]}))
    dtype, rounding = ("bfloat16", 2e-2) if "Qwen4Moe" in architecture else ("float32", 1e-5)  # it takes no other
    results = on_two_ranks(run_the_tower, tmp_path, dtype)
    assert " is on: our " in results[0][0]
    for _, exchanges, error in results:
        assert exchanges
        assert error < rounding
