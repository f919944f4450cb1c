import pytest

from relit.api import gangs
from tests.kubernetes.cluster import Namespace


@pytest.fixture
def make_namespace(tmp_path):
    """Each namespace has to be empty at the end of the test, without any help."""
    made = []

    def make(rules=None):
        made.append(Namespace(tmp_path, rules))
        return made[-1]

    earlier = set(gangs.running())
    yield make
    leftovers = [name for namespace in made for name in namespace.leftovers()]
    for gang in set(gangs.running()) - earlier:
        gangs.release(gang)
    for namespace in made:
        namespace.close()
    assert not leftovers


@pytest.fixture
def namespace(make_namespace):
    return make_namespace()
