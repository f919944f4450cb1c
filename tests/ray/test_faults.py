"""Faults of whole nodes, and Ray's own kills."""

import psutil
import pytest

import relit
from tests.contract.work import announce_and_wait, process, rank, run
from tests.ray import cluster as testbed
from tests.ray import work
from tests.support import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

APART = {"strategy": "STRICT_SPREAD"}


@pytest.mark.parametrize(
    ("how", "worker", "kind"),
    [("kill_node", 0, "crash"), ("drain", 1, "preempted"), ("stop_node", 1, "preempted")],
)
def test_a_node_that_goes_ends_the_call_and_is_replaced(cluster, background, output, how, worker, kind):
    with relit.fn(run).to(work.compute(2, gpus=6, grace_period=2, ray=APART)) as remote:
        before, node = remote(process), testbed.host_of(remote, worker).name
        waiting = background(remote, announce_and_wait)
        output.wait_for("waiting", 12)
        getattr(cluster, how)(node)
        error = waiting.exception(120)
        assert isinstance(error, relit.WorkerLost)
        assert (error.fault.kind, error.fault.worker, error.fault.host) == (kind, worker, node), error
        kept = [new == old for new, old in zip(remote(process), before, strict=True)]
        assert kept == [each // 6 != worker for each in range(12)]
        places = remote(work.place)
        assert len(set(places)) == 12
        assert node not in dict(places)
        if how == "drain":
            # It leaves only once the gang holds nothing there.
            cluster.wait_until_gone(node)


def test_a_node_with_a_hardware_fault_is_never_used_again(cluster):
    def fail():
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")

    with relit.fn(run).to(work.compute(1, launch_timeout=120)) as remote:
        used = []
        for _ in range(3):
            used.append(remote(work.place)[0][0])
            with pytest.raises(relit.WorkerLost) as raised:
                remote(fail)
            assert (raised.value.fault.kind, raised.value.fault.host) == ("hardware", used[-1])
        assert {remote(work.place)[0][0]} == set(cluster.nodes) - set(used)


def test_an_elastic_gang_shrinks_when_a_node_is_drained_and_grows_when_one_joins(cluster):
    import ray

    options = {"resources": {"rare": 1}}
    nodes = [cluster.add_node({"rare": 1}, num_gpus=0) for _ in range(2)]
    with relit.fn(rank).to(work.compute(2, min_workers=1, ray=options, grace_period=2)) as remote:
        wait_until(lambda: remote() == [0, 1], "both workers")
        cluster.drain(nodes[0])
        wait_until(lambda: len(remote.compute.pod_names()) == 1, "the notice")
        assert remote() == [0]
        assert "PENDING" in [each["state"] for each in ray.util.placement_group_table().values()]
        cluster.wait_until_gone(nodes[0])
        nodes.append(cluster.add_node({"rare": 1}, num_gpus=0))
        wait_until(lambda: remote() == [0, 1], "the gang to grow", 120)
    for node in nodes[1:]:
        cluster.stop_node(node)


def test_a_kill_by_rays_memory_monitor_is_an_out_of_memory(cluster):
    memory, room_bytes = psutil.virtual_memory(), 3 << 30
    threshold = (memory.total - memory.available + room_bytes) / memory.total
    if threshold > 0.8:
        pytest.skip("needs more free memory")
    node = cluster.add_node({"small": 1}, {"RAY_memory_usage_threshold": str(threshold)}, num_gpus=0)
    with relit.fn(run).to(work.compute(1, ray={"resources": {"small": 1}})) as remote:
        with pytest.raises(relit.OutOfMemory, match=r"(?s)memory monitor.*memory=") as raised:
            remote(work.eat_memory, 2 * room_bytes)
        assert (raised.value.fault.kind, raised.value.fault.host) == ("host_oom", node)
        assert remote(rank) == [0]
    cluster.stop_node(node)
