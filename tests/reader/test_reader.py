"""The test model reads its tables, and stops doing so when a part that this package replaces is broken."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.models.qwen3_vl import modeling_qwen3_vl

from tests.support import tables


@pytest.fixture
def model():
    return AutoModelForImageTextToText.from_pretrained(tables.READER, dtype=torch.float32)


def accuracy(model, count=120):
    processor = AutoProcessor.from_pretrained(tables.READER, padding_side="left")
    examples = tables.held_out(count)
    inputs = processor(
        images=[example.picture for example in examples],
        text=[f"<|vision_start|><|image_pad|><|vision_end|>{example.question}" for example in examples],
        padding=True,
        return_tensors="pt",
    )
    output = model.generate(**inputs, max_new_tokens=4, pad_token_id=processor.tokenizer.pad_token_id)
    answers = processor.batch_decode(output[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    return np.mean([answer == example.answer for answer, example in zip(answers, examples, strict=True)])


def shuffle_tower_heads(model, monkeypatch):
    for block in model.model.visual.blocks:
        block.attn.proj.register_forward_pre_hook(lambda _, args, size=block.attn.head_dim: args[0].roll(size, -1))


def drop_tower_rotary(model, monkeypatch):
    monkeypatch.setattr(modeling_qwen3_vl, "apply_rotary_pos_emb_vision", lambda query, key, *_: (query, key))


def drop_deepstack(model, monkeypatch):
    for merger in model.model.visual.deepstack_merger_list:
        merger.register_forward_hook(lambda _, args, output: torch.zeros_like(output))


def read_only_the_time_row_of_mrope(model, monkeypatch):
    rotary = model.model.language_model.rotary_emb
    rotary.register_forward_pre_hook(lambda _, args: (args[0], args[1][:1].expand_as(args[1])))


def test_reads_held_out_tables(model):
    assert accuracy(model) >= 0.98


@pytest.mark.parametrize(
    "fault", [shuffle_tower_heads, drop_tower_rotary, drop_deepstack, read_only_the_time_row_of_mrope]
)
def test_a_fault_spoils_most_answers(model, fault, monkeypatch):
    fault(model, monkeypatch)
    assert accuracy(model) < 0.5
