"""Huawei Ascend, through torch_npu."""

import logging
import re
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import torch

from vllm_ascend_vit.devices.base import Candidate, Device, MropeSpec, TowerSpec, listed
from vllm_ascend_vit.devices.npu import attention, mrope, tower
from vllm_ascend_vit.devices.triton import MODULES as TRITON_OPS
from vllm_ascend_vit.devices.triton import triton_candidates
from vllm_ascend_vit.devices.triton.launcher import Launcher

logger = logging.getLogger(__name__)

# A vector core's Unified Buffer is 192 KiB: twelve such tiles in fp32, of which double buffering takes its share.
TILE_ELEMENTS = 4096

# The chips of Atlas A2 and A3, by the driver's names. "Ascend910B" with no digit is an older chip.
_PROFILES = {r"Ascend910B\d": "910b", r"Ascend910_93": "910c"}


class Npu(Device):
    type = "npu"
    collective_backend = "hccl"

    def is_available(self) -> bool:
        return find_spec("torch_npu") is not None and import_module("torch_npu").npu.is_available()

    def toolkit(self) -> str:
        return f"CANN {import_module('torch_npu.utils.collect_env').get_cann_version()}"

    def why_unseen(self) -> str | None:
        if find_spec("torch_npu") is None or self.is_available():
            return None
        return "Source CANN's set_env.sh, and check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES."

    def use_full_float32(self) -> None:
        torch.get_device_module(self.type).conv.allow_hf32 = False  # on by default

    def profile_name(self) -> str:
        chip = self.name()
        for pattern, profile in _PROFILES.items():
            if re.match(pattern, chip):
                return profile
        logger.warning(
            "vllm-ascend-vit has no profile of the %s, and plans as for a 910C: run `plan --calibrate`", chip
        )
        return "910c"

    def launcher(self) -> Launcher:
        """One program a vector core: further programs would only queue, each at the cost of a launch."""
        return Launcher(TILE_ELEMENTS, torch.get_device_module(self.type).get_device_properties().vector_core_num)

    def tower_candidates(self, op: str, spec: TowerSpec) -> list[Candidate]:
        vendor = attention.candidates if op == "attention" else partial(tower.candidates, op)
        return self._beside_ours(op, partial(vendor, spec))

    def mrope_candidates(self, spec: MropeSpec) -> list[Candidate]:
        return self._beside_ours("mrope", partial(mrope.candidates, spec))

    def _beside_ours(self, op: str, vendor: Callable[[], list[Candidate]]) -> list[Candidate]:
        # The 310 series has no Triton, and neither attention. It is not worth trying: a kernel that fails on the device
        # ends torch_npu's task queue.
        if self.name().startswith("Ascend310"):
            return []
        ours = listed("triton", lambda: triton_candidates(op, self.launcher())) if op in TRITON_OPS else []
        return listed("torch_npu", vendor) + ours
