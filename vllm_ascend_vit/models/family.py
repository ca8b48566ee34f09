"""What a family's file states. The hosts' classes are named, not imported, and so is torch: `plan` needs neither."""

from collections.abc import Callable
from typing import Any, NamedTuple

from vllm_ascend_vit.planning.first_token import LanguageModel
from vllm_ascend_vit.planning.shape import TowerShape
from vllm_ascend_vit.tower.parts import Parts

VISION, AUDIO = "visual", "audio_tower"
"""A model's attribute for each tower, in both hosts and in its checkpoint."""
SECTIONS = {VISION: "vision_config", AUDIO: "audio_config"}


class TowerKind(NamedTuple):
    """Towers with the same layers."""

    shape: Callable[[Any], TowerShape]
    """From its section of a configuration."""
    config_fields: Callable[[Any], dict[str, Any]]
    """The way back."""
    describe: Callable[[Any, Any, Any], Parts]
    """From either host's tower, its shape and a `Layers`."""
    float_weight: str
    """One that is neither quantised nor packed, and so tells a tower's device and dtype."""
    activated_linear: str
    """The layer of a block's MLP that the activation follows."""
    vllm_class: tuple[str, str]


class ModelType(NamedTuple):
    """A model that transformers loads, by the names of its classes there."""

    module: str
    towers: dict[str, str]
    rotary: str
    """The language model's."""
    qk_norm: str | None
    norm_weight_offset: float = 0.0
    interleaved: bool = True
    video_processor: str = "Qwen3VLVideoProcessor"
    thinker_config: str | None = None
    """Reads the configuration in place of AutoConfig."""
    padded_encoder: str | None = None
    """Another form of the audio encoder, which takes padded features and leaves the projector to its model."""


class Family(NamedTuple):
    towers: dict[str, TowerKind]
    model_types: dict[str, ModelType]
    architectures: tuple[str, ...]
    """vLLM's."""
    attention_classes: tuple[str, ...]
    """Those of vLLM's language model."""
    sizes: dict[str, tuple[TowerShape, ...]]
    """The towers of published models."""
    language_models: dict[str, LanguageModel]
    """Those of the published models that take pictures."""
    served_types: tuple[str, ...] = ()
    """Further model types with these towers, for a server only."""
