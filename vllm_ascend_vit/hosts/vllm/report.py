"""The start-up line, and a warning for each part that stands aside."""

import logging
from typing import NamedTuple

from vllm_ascend_vit import PREFIX, __version__
from vllm_ascend_vit.settings import settings

logger = logging.getLogger(__name__)

TOWER, AUDIO_ENCODER, MROPE, PREFILL = "tower", "audio encoder", "mrope", "prefill"
PREPROCESSING = "preprocessing"


class Outcome(NamedTuple):
    ours: bool
    detail: str
    stood_aside: bool = False
    """We could not run the part. Not so if the model has no use for it, or stock's was pinned or is as fast."""

    @classmethod
    def aside(cls, reason: str) -> "Outcome":
        return cls(False, reason, stood_aside=True)


def report(outcomes: dict[str, Outcome], warns: bool = True, sums_up: bool = True) -> None:
    """Every rank calls this, so that all of them stop if a required part is missing. Few of them speak."""
    aside = [f"the stock {part}: {outcome.detail}" for part, outcome in outcomes.items() if outcome.stood_aside]
    if aside and settings().enable == "required":
        raise RuntimeError(f"{PREFIX}ENABLE is required, but vllm-ascend-vit would keep {'; and '.join(aside)}")
    for message in aside if warns else ():
        logger.warning("vllm-ascend-vit keeps %s", message)
    if sums_up:
        logger.info("vllm-ascend-vit %s: %s", _state(outcomes), listing(outcomes))


def listing(outcomes: dict[str, Outcome]) -> str:
    in_order = sorted(outcomes.items(), key=lambda item: item[0] == PREFILL)
    return ", ".join(f"{'our' if one.ours else 'stock'} {part} ({one.detail})" for part, one in in_order)


def _state(outcomes: dict[str, Outcome]) -> str:
    towers = [outcome for part, outcome in outcomes.items() if part in (TOWER, AUDIO_ENCODER)]
    if any(tower.ours for tower in towers) and not any(tower.stood_aside for tower in towers):
        return f"{__version__} is on"
    return f"{__version__} is partly on" if any(outcome.ours for outcome in outcomes.values()) else "is off"
