"""Device profiles: the constants of the cost model, built in or saved by calibration."""

from codecs import BOM_UTF8
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt, ValidationError

from vllm_ascend_vit.validation import one_line


class DeviceProfile(BaseModel):
    """Rates are for one rank. This is also the format of a saved profile."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    version: Literal[1] = 1
    name: str
    measured: bool
    """Whether the constants were measured on the ranks that they describe."""
    linear_flops: PositiveFloat
    attention_flops: PositiveFloat
    memory_bytes_per_second: PositiveFloat
    link_bytes_per_second: dict[PositiveInt, PositiveFloat] = Field(min_length=1)
    """What a rank sends to all others together, by the size of the group."""
    collective_seconds: NonNegativeFloat
    launch_seconds: NonNegativeFloat
    overlap: bool = False
    """Whether attention on whole frames was measured to hide an exchange."""
    uneven_slowdown: float = Field(default=1.0, ge=1)
    """How many times as long an exchange takes when its messages differ in size."""

    def link_rate(self, ranks: int) -> float:
        sizes, rates = zip(*sorted(self.link_bytes_per_second.items()), strict=True)
        return float(np.interp(ranks, sizes, rates))


# docs/planning.md gives the source of each figure, and says which are assumptions.
BUILT_IN_PROFILES = {
    profile.name: profile
    for profile in (
        DeviceProfile(
            name="910b",
            measured=False,
            linear_flops=328e12,
            attention_flops=164e12,
            memory_bytes_per_second=640e9,
            link_bytes_per_second={2: 19e9, 4: 48e9, 8: 130e9},
            collective_seconds=50e-6,
            launch_seconds=10e-6,
        ),
        DeviceProfile(
            name="910c",
            measured=False,
            linear_flops=328e12,
            attention_flops=164e12,
            memory_bytes_per_second=640e9,
            link_bytes_per_second={2: 130e9},
            collective_seconds=50e-6,
            launch_seconds=10e-6,
            uneven_slowdown=2,
        ),
        DeviceProfile(
            name="gpu",
            measured=False,
            linear_flops=300e12,
            attention_flops=150e12,
            memory_bytes_per_second=1500e9,
            link_bytes_per_second={2: 50e9},
            collective_seconds=30e-6,
            launch_seconds=10e-6,
        ),
        DeviceProfile(
            name="cpu",
            measured=False,
            linear_flops=380e9,
            attention_flops=320e9,
            memory_bytes_per_second=20e9,
            link_bytes_per_second={2: 1.5e9},
            collective_seconds=200e-6,
            launch_seconds=10e-6,
        ),
    )
}


def load_profile(name_or_path: str) -> DeviceProfile:
    if name_or_path.lower() in BUILT_IN_PROFILES:
        return BUILT_IN_PROFILES[name_or_path.lower()]
    path = Path(name_or_path).expanduser()
    if not path.is_file():
        raise ValueError(f"device profile {name_or_path!r} is neither a file nor one of {', '.join(BUILT_IN_PROFILES)}")
    try:
        return DeviceProfile.model_validate_json(path.read_bytes().removeprefix(BOM_UTF8))
    except ValidationError as error:
        raise ValueError(f"{path} is not a device profile: {one_line(error)}") from None
