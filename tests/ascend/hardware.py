"""The accelerator in this machine, or None."""

from vllm_ascend_vit.devices.gpu import Cuda, Xpu
from vllm_ascend_vit.devices.npu import Npu

ACCELERATOR = next((device for device in (Npu(), Cuda(), Xpu()) if device.is_available()), None)
