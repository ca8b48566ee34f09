"""One file a family. A model is known by its `model_type`, and one that is not listed is not ours."""

import re
from typing import TYPE_CHECKING, Any

from vllm_ascend_vit.models import qwen2_5_vl, qwen3_5, qwen3_asr, qwen3_omni, qwen3_vl
from vllm_ascend_vit.models.family import AUDIO, VISION, TowerKind
from vllm_ascend_vit.planning.shape import AudioShape, TowerShape
from vllm_ascend_vit.tower.parts import Parts

if TYPE_CHECKING:
    from vllm_ascend_vit.tower.layers import Layers

FAMILIES = [one.FAMILY for one in (qwen3_vl, qwen3_5, qwen2_5_vl, qwen3_omni, qwen3_asr)]
MODEL_TYPES = {name: kind for family in FAMILIES for name, kind in family.model_types.items()}
BUILT_IN_SHAPES = {name: shapes for family in FAMILIES for name, shapes in family.sizes.items()}
LANGUAGE_MODELS = {name: one for family in FAMILIES for name, one in family.language_models.items()}
_TOWERS = {name: family.towers for family in FAMILIES for name in (*family.model_types, *family.served_types)}


def kind_of_config(config: Any) -> TowerKind | None:
    """From a `vision_config` or an `audio_config`. Its class has the type: a checkpoint may write any in a section."""
    for model_type in (getattr(base, "model_type", "") for base in type(config).__mro__):
        if towers := _TOWERS.get(re.sub(r"(_vision|_audio)?(_encoder)?$", "", model_type, count=1)):
            return towers.get(AUDIO if "_audio" in model_type or VISION not in towers else VISION)
    return None


def shape_from_config(config: Any) -> TowerShape:
    if (kind := kind_of_config(config)) is None:
        raise ValueError(f"{config.model_type} is not a tower of a supported model")
    return kind.shape(config)


def attribute_of(shape: TowerShape) -> str:
    return AUDIO if isinstance(shape, AudioShape) else VISION


def kind_of(shape: TowerShape) -> TowerKind:
    return _TOWERS[shape.family][attribute_of(shape)]


def describe(tower: Any, layers: "Layers") -> Parts:
    shape = layers.setup.cost.shape
    return kind_of(shape).describe(tower, shape, layers)
