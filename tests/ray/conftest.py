import pytest

from tests import support
from tests.contract.conftest import background, output  # noqa: F401
from tests.ray import cluster as testbed


@pytest.fixture
def cluster():
    """Four whole nodes, on which the test must leave nothing."""
    running = testbed.running()
    running.fill()
    before = set(running.leftovers())
    yield running
    support.wait_until(lambda: set(running.leftovers()) <= before, "the test's gangs to leave nothing behind")
