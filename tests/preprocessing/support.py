import torch
from vllm.multimodal.inputs import MultiModalKwargsItem
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from vllm_ascend_vit.hosts.vllm.preprocessing.transport import unpack
from vllm_ascend_vit.media.compact import PatchBatch

KEYS = {"image_patches": "pixel_values", "video_patches": "pixel_values_videos"}


def render(renderer, media, options=None, **how):
    """`media` maps each modality to its items."""
    counts = {modality: len(items) for modality, items in media.items()}
    prompt = renderer.mm_processor.dummy_inputs.get_dummy_text(counts) + "What is this?"
    request = {"prompt": prompt, "multi_modal_data": media, "mm_processor_kwargs": options or {}}
    return renderer.render_cmpl([request], **how)[0]


def items_of(result):
    return [item for items in result["mm_kwargs"].values() for item in items]


def is_compact(result):
    return all(KEYS.keys() & item.keys() for item in items_of(result))


def as_sent(item):
    return MsgpackDecoder(MultiModalKwargsItem).decode(MsgpackEncoder().encode(item))


def assert_same(got, wanted, dtype):
    assert got["prompt_token_ids"] == wanted["prompt_token_ids"]
    assert got["mm_hashes"] == wanted["mm_hashes"]
    assert got["mm_placeholders"] == wanted["mm_placeholders"]
    for ours, stock in zip(items_of(got), items_of(wanted), strict=True):
        if ours is None or stock is None:  # the engine has it already
            assert ours is stock
            continue
        fields = {
            KEYS.get(key, key): PatchBatch([unpack(one.data)]).whole(torch.device("cpu"), dtype)
            if key in KEYS
            else one.data
            for key, one in as_sent(ours).items()
        }
        torch.testing.assert_close(fields, {key: one.data for key, one in as_sent(stock).items()}, rtol=0, atol=0)
