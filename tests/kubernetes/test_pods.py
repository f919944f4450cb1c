"""Where pods go, what they mount, and how many there are."""

import contextlib
import json

import pytest

import relit
from relit.spec.spec import Layout, Resources, Spec
from tests.kubernetes import cluster, work
from tests.kubernetes.cluster import kubectl, until

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def allocated(namespace, spec):
    allocation = namespace.backend().open("pods", spec)
    try:
        yield allocation
    finally:
        allocation.release()


def hosts_of(allocation, spec, avoid=()):
    allocation.request(spec, avoid)
    until(lambda: len(allocation.poll().hosts) == spec.layout.workers, "the pods")
    return allocation.poll().hosts


def test_a_gang_grows_shrinks_and_keeps_off_nodes(namespace):
    two, three, one = (Spec(layout=Layout("spmd", workers=count)) for count in (2, 3, 1))
    *avoid, left = cluster.nodes()
    with allocated(namespace, two) as allocation:
        first = hosts_of(allocation, two)
        allocation.discard(first[0])
        grown = hosts_of(allocation, three, avoid)
        assert grown[1] == first[1] and grown[0].id != first[0].id
        assert (grown[0].name, grown[2].name) == (left, left)
        assert hosts_of(allocation, one) == grown[:1]
        until(lambda: len(namespace.get("pods")) == 1, "the spare pods to go")
        assert len(namespace.leftovers()) == 4


def test_a_pod_that_is_evicted_before_it_starts_is_asked_for_again(namespace):
    spec = Spec(cluster={"node_selector": {"no": "such"}})
    with allocated(namespace, spec) as allocation:
        allocation.request(spec)
        (first,) = until(allocation.pods, "the pod")
        namespace.evict(first["metadata"]["name"])

        def another():
            assert not allocation.poll().hosts
            return [pod for pod in allocation.pods() if pod["metadata"]["uid"] != first["metadata"]["uid"]]

        until(another, "another pod")


def test_gpus_and_their_type_decide_the_node(namespace):
    """The testbed's GPUs are only numbers, which is all that the scheduler sees."""
    cluster.require_testbed()
    node, label = cluster.nodes()[0], f"relit.test/{namespace.name}"
    capacity = {"nvidia.com/gpu": "2"}
    patch = json.dumps({"status": {"capacity": capacity, "allocatable": capacity}})
    kubectl("patch", "node", node, "--subresource=status", "--type=merge", "-p", patch)
    kubectl("label", "node", node, f"{label}=L4")
    spec = Spec(Resources(gpus=2, gpu_type=f"{label}: L4"), Layout("spmd", workers=2))
    with allocated(namespace, spec) as allocation:
        allocation.request(spec)
        assert [host.name for host in until(lambda: allocation.poll().hosts, "a pod")] == [node]
        assert "Insufficient nvidia.com/gpu" in allocation.poll().waiting_for


def test_a_suspended_job_counts_as_queued(namespace):
    """Kueue's webhook suspends a Job like this, and its controller resumes it."""
    spec = Spec(cluster={"queue_name": "night", "service_template": {"spec": {"suspend": True}}})
    with allocated(namespace, spec) as allocation:
        allocation.request(spec)
        progress = allocation.poll()
        assert progress.queued and "queue night" in progress.waiting_for
        (job,) = namespace.get("jobs", "-l", "kueue.x-k8s.io/queue-name=night")
        namespace.kubectl("patch", "job", job["metadata"]["name"], "-p", '{"spec": {"suspend": false}}')
        until(lambda: allocation.poll().hosts, "the pod")


def test_an_elastic_gang_starts_within_its_quota(namespace):
    namespace.limit(pods=1)
    compute = relit.Compute(backend=namespace.backend()).distribute("spmd", workers=2, min_workers=1)
    with relit.fn(work.act).to(compute) as act:
        assert len(act()) == 1


def test_a_volume_is_made_on_first_use_and_outlives_the_gang(namespace, tmp_path, monkeypatch):
    cluster.require_testbed()
    (disk := tmp_path / "disk").mkdir()
    spec = {"capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteMany"], "hostPath": {"path": str(disk)}}
    namespace.create({"kind": "PersistentVolume", "metadata": {"name": namespace.name}, "spec": spec})
    namespace.configure(tmp_path)
    monkeypatch.chdir(tmp_path)
    volume = relit.Volume("data", "1Gi", "/mnt/data", volume_name=namespace.name)
    try:
        assert not volume.exists()
        compute = relit.Compute(backend="kubernetes", volumes=[volume])
        with relit.fn(work.append).to(compute) as append:
            assert append("/mnt/data/note", "kept") == "kept"
        assert (disk / "note").read_text() == "kept"
        assert relit.Volume.from_name("data").mount_path == "/mnt/data"
        volume.delete()
        assert not volume.exists()
        with pytest.raises(ValueError, match="no volume 'data'"):
            until(lambda: not relit.Volume.from_name("data"), "the claim to go")
    finally:
        kubectl("delete", "persistentvolume", namespace.name, "--wait=false")
