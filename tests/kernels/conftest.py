import pytest
import torch

from tests.kernels.support import INSTRUCTION_SETS, using


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    before = torch.get_num_threads()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(params=INSTRUCTION_SETS)
def instruction_set(request):
    with using(request.param):
        yield request.param


@pytest.fixture(params=[1, 3])
def threads(request, _seeded_on_one_thread):
    torch.set_num_threads(request.param)
