"""The kinds of device. No code outside this package tests a device's name."""

import torch

from vllm_ascend_vit.devices.base import Device
from vllm_ascend_vit.devices.cpu import Cpu
from vllm_ascend_vit.devices.gpu import Cuda, Xpu
from vllm_ascend_vit.devices.npu import Npu

# In order of preference.
DEVICES: dict[str, Device] = {device.type: device for device in (Npu(), Cuda(), Xpu(), Cpu())}


def device_for(device: torch.device) -> Device:
    if device.type not in DEVICES:
        raise ValueError(f"device {device} is not supported; use one of {', '.join(DEVICES)}")
    return DEVICES[device.type]


def find_device(name: str | None = None) -> Device:
    """The named kind of device, or the best one on this machine."""
    if name is None:
        return next(device for device in DEVICES.values() if device.is_available())
    if name not in DEVICES or not DEVICES[name].is_available():
        present = ", ".join(name for name, device in DEVICES.items() if device.is_available())
        raise ValueError(f"device {name!r} is not available; this machine has: {present}")
    return DEVICES[name]
