"""A checkpoint's configuration, from a folder or the hub."""

from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoConfig, PreTrainedConfig

from vllm_ascend_vit.models import MODEL_TYPES
from vllm_ascend_vit.models.family import SECTIONS, VISION, ModelType

Model = str | PathLike[str]


class Config(NamedTuple):
    kind: ModelType
    towers: dict[str, Any]
    text: Any

    def tower(self, name: str, model: Model) -> Any:
        if name not in self.towers:
            raise ValueError(f"{model} has no {'vision tower' if name == VISION else 'audio encoder'}")
        return self.towers[name]


def load_class(kind: ModelType, name: str) -> Any:
    return getattr(import_module(f"transformers.models.{kind.module}.modeling_{kind.module}"), name)


def stored_fields(model: Model) -> dict[str, Any]:
    path = Path(model)
    if (path.is_absolute() or path.exists() or str(model).startswith(".")) and not (path / "config.json").is_file():
        raise FileNotFoundError(f"{model} is not a checkpoint folder: it has no config.json")
    try:
        return PreTrainedConfig.get_config_dict(model)[0]
    except OSError as error:  # transformers' type for everything
        if isinstance(error.__context__, ValueError) and path.is_dir():
            raise ValueError(f"{path / 'config.json'} is not JSON: {error.__context__}") from None
        raise


def hidden_size(model: Model) -> int:
    """Of the language model, whether or not there is a tower."""
    fields = stored_fields(model)
    for section in ("thinker_config", "text_config"):
        fields = fields.get(section, fields)
    if "hidden_size" not in fields:
        raise ValueError(f"{model}'s config.json gives no hidden_size")
    return fields["hidden_size"]


def load_config(model: Model) -> Config:
    fields = stored_fields(model)
    model_type = fields.get("model_type")
    if model_type not in MODEL_TYPES:
        raise ValueError(f"{model} is a {model_type} model; supported are {', '.join(MODEL_TYPES)}")
    kind = MODEL_TYPES[model_type]
    if kind.thinker_config:
        config = load_class(kind, kind.thinker_config)(**_sections(fields.get("thinker_config", fields)))
    else:
        config = AutoConfig.from_pretrained(model, trust_remote_code=False)
    return Config(kind, {name: getattr(config, SECTIONS[name]) for name in kind.towers}, config.text_config)


def _sections(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        section: {name: value for name, value in fields[section].items() if name != "model_type"}
        for section in (*SECTIONS.values(), "text_config")
        if section in fields
    }
