"""The VLLM_ASCEND_VIT_* environment variables."""

import logging
import os
import re
from difflib import get_close_matches
from functools import cache
from multiprocessing import parent_process
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from vllm_ascend_vit import PREFIX
from vllm_ascend_vit.validation import one_line

logger = logging.getLogger(__name__)

# What Kubernetes gives every pod for a Service whose name is ours, or starts with it.
_OF_A_SERVICE = re.compile(r"_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT(_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?)?)$")

Mode = Literal["auto", "whole", "shared"]
OpName = Literal["attention", "rotary_pack", "add_layer_norm", "add_rms_norm", "gelu", "mrope"]


def _parse_pins(text: Any) -> Any:
    if not isinstance(text, str):
        return text
    pins = [pin.strip().partition("=") for pin in text.split(",")]
    if not all(op and name for op, _, name in pins):
        raise ValueError("expected OP=CANDIDATE[,OP=CANDIDATE...]")
    return {op.strip(): name.strip() for op, _, name in pins}


def _parse_switch(text: Any) -> Any:
    return "required" if str(text).lower() == "required" else TypeAdapter(bool).validate_python(text)


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    enable: Annotated[bool | Literal["required"], BeforeValidator(_parse_switch)] = True
    plan: Annotated[Mode, BeforeValidator(str.lower)] = "auto"
    patch_budget: int = Field(8192, ge=4)
    profile: str | None = None
    kernels: Annotated[dict[OpName, str], BeforeValidator(_parse_pins)] = {}
    preprocess: bool = True
    log_plans: bool = False
    sp_min_tokens: int | None = Field(None, ge=1)
    portable_sampling: bool = False


VARIABLES = {PREFIX + name.upper(): name for name in Settings.model_fields}


def _given() -> dict[str, str]:
    """An empty variable counts as unset."""
    return {name: value.strip() for name, value in os.environ.items() if name.startswith(PREFIX) and value.strip()}


def misspellings() -> list[str]:
    """A message for each variable that has our prefix and is no setting."""
    unknown = sorted(name for name in _given() if name not in VARIABLES and not _OF_A_SERVICE.search(name))
    return [
        f"{name} is not a setting; did you mean {get_close_matches(name, VARIABLES, n=1, cutoff=0)[0]}?"
        for name in unknown
    ]


@cache
def settings() -> Settings:
    """This process's settings."""
    if parent_process() is None:  # the workers and ranks that it starts would say the same
        for message in misspellings():
            logger.warning("vllm-ascend-vit: %s", message)
    given = {name: value for name, value in _given().items() if name in VARIABLES}
    try:
        return Settings.model_validate({VARIABLES[name]: value for name, value in given.items()})
    except ValidationError as error:
        as_typed = {VARIABLES[name]: f"{name}={value}" for name, value in given.items()}
        raise ValueError(one_line(error, as_typed.__getitem__)) from None
