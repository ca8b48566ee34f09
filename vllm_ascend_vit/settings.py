"""The VLLM_ASCEND_VIT_* environment variables."""

import os
from difflib import get_close_matches
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from vllm_ascend_vit.validation import one_line

PREFIX = "VLLM_ASCEND_VIT_"

Mode = Literal["auto", "whole", "shared"]
OpName = Literal["attention", "rotary_pack", "add_layer_norm", "add_rms_norm", "gelu", "mrope"]


def _parse_pins(text: Any) -> Any:
    if not isinstance(text, str):
        return text
    pins = [pin.strip().partition("=") for pin in text.split(",")]
    if not all(op and name for op, _, name in pins):
        raise ValueError("expected OP=CANDIDATE[,OP=CANDIDATE...]")
    return {op.strip(): name.strip() for op, _, name in pins}


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    enable: bool = True
    plan: Annotated[Mode, BeforeValidator(str.lower)] = "auto"
    patch_budget: int = Field(8192, ge=4)
    profile: str | None = None
    kernels: Annotated[dict[OpName, str], BeforeValidator(_parse_pins)] = {}
    log_plans: bool = False
    sp_min_tokens: int | None = Field(None, ge=1)
    portable_sampling: bool = False


VARIABLES = {PREFIX + name.upper(): name for name in Settings.model_fields}


@cache
def settings() -> Settings:
    """This process's settings. An empty variable counts as unset."""
    given = {name: value.strip() for name, value in os.environ.items() if name.startswith(PREFIX) and value.strip()}
    for name in given.keys() - VARIABLES.keys():
        (closest,) = get_close_matches(name, VARIABLES, n=1, cutoff=0)
        raise ValueError(f"{name} is not a setting; did you mean {closest}?")
    try:
        return Settings.model_validate({VARIABLES[name]: value for name, value in given.items()})
    except ValidationError as error:
        as_typed = {VARIABLES[name]: f"{name}={value}" for name, value in given.items()}
        raise ValueError(one_line(error, as_typed.__getitem__)) from None
