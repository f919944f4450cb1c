import signal

import pytest

from relit.torch.state import lifetime


@pytest.fixture(autouse=True)
def no_state_outlives_its_test():
    handler = signal.getsignal(signal.SIGTERM)
    yield
    for keeper in list(lifetime.Open.keepers):
        lifetime.close(keeper, "the test is over")
    signal.signal(signal.SIGTERM, handler)
