from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.models.families.servers import SETUPS, checkpoint_for, record

FOLDER = Path(__file__).parent


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    return {
        layout: checkpoint_for(tmp_path_factory.mktemp(layout), layout) for layout in {one.layout for one in SETUPS}
    }


@pytest.fixture(scope="session")
def recordings(request, checkpoints):
    """A future for each setup of the selected tests, and for its reference.

    Starting a server takes one core and nearly all of the time, so two start at once.
    """
    chosen = [item.callspec.params["setup"] for item in request.session.items if item.path.parent == FOLDER]
    # References first: the first server of each architecture inspects its class, and the others find that cached.
    setups = dict.fromkeys([*(setup.reference for setup in chosen), *chosen])
    pool = ThreadPoolExecutor(2)
    yield {setup: pool.submit(record, checkpoints[setup.layout], setup) for setup in setups}
    pool.shutdown(cancel_futures=True)
