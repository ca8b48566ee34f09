import pytest

from vllm_ascend_vit.devices import find_device


def pytest_runtest_setup():
    if find_device().synchronous:
        pytest.fail("these tests need an NPU or a GPU", pytrace=False)
