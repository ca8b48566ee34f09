import pytest

from tests.support.checkpoints import random_checkpoint


@pytest.fixture(scope="session")
def with_heads(tmp_path_factory):
    """Checkpoints by their number of heads, which are narrow to keep eight ranks quick."""
    return {
        heads: random_checkpoint(
            tmp_path_factory.mktemp("model"), vision={"num_heads": heads, "hidden_size": 8 * heads}
        )
        for heads in (2, 16, 20)
    }
