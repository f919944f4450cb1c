import pytest

from relit.agent.snapshots import next_host
from relit.wire.plan import Host


@pytest.mark.parametrize(
    ("machines", "copies"),
    [("a", "0"), ("aaa", "120"), ("abc", "120"), ("aabb", "2301"), ("aaab", "3330"), ("abab", "1032")],
)
def test_a_snapshot_is_copied_to_another_machine_if_there_is_one(machines, copies):
    hosts = [Host(str(number), name, "", 0, []) for number, name in enumerate(machines)]
    assert "".join(next_host(hosts, host.id) for host in hosts) == copies
