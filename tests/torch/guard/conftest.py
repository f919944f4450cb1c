import gc

import pytest


@pytest.fixture(autouse=True)
def quick_collections():
    """The guard collects garbage at each fault, which is slow in a process as large as pytest's."""
    gc.freeze()
    yield
    gc.unfreeze()
