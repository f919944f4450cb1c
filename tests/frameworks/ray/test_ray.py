import os
import signal
import subprocess
import sys

import psutil
import pytest
import ray

import relit
from benchmarks import programs
from examples.frameworks import train_ray as example
from tests.frameworks import rig

# Every run of a trainer starts new processes, and each imports torch.
pytestmark = pytest.mark.timeout(400)


@pytest.fixture(scope="module", autouse=True)
def offline():
    programs.require_only_loopback()
    with programs.scratch_directory() as home, pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        yield


@pytest.fixture(scope="module")
def gang(offline):
    with rig.gang_of(example.train, "ray", cpus=2, memory_limit="512Mi") as gang:
        yield gang


def cluster():
    ray.init(address="auto")
    return {node["NodeID"]: node["Resources"]["CPU"] for node in ray.nodes() if node["Alive"]}


def lopsided_loop(config):
    too_big = ray.train.get_context().get_world_rank() == 1
    example.loop(config | {"batch_size": 65536} if too_big else config)


def test_the_call_runs_on_the_head_of_a_cluster_of_the_workers(gang):
    assert gang.apply(os.getenv, "RANK") == "0"
    assert gang.apply(os.getenv, "RAY_HEAD_NODE_IP") == "127.0.0.1"
    assert list(gang.apply(cluster).values()) == [2, 2]


def test_the_cluster_answers_only_to_its_token(gang):
    address, token = (gang.apply(os.getenv, name) for name in ("RAY_ADDRESS", "RAY_AUTH_TOKEN"))
    ask = f"import ray; print(len(ray._raylet.GcsClient({address!r}).get_all_node_info()), 'nodes')"

    def answer(**variables):
        environment = os.environ | {"RAY_py_gcs_connect_timeout_s": "5", **variables}
        done = subprocess.run([sys.executable, "-c", ask], env=environment, capture_output=True, timeout=120)
        return (done.stdout + done.stderr).decode()

    assert "2 nodes" in answer(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=token)
    assert "AuthenticationError" in answer(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN="0" * len(token))


def test_out_of_memory_on_one_rank_then_a_trainer_under_a_tuner(gang):
    nodes = gang.apply(cluster)
    with pytest.raises(relit.OutOfMemory) as caught:
        gang.train(loop=lopsided_loop)
    assert caught.value.fault.rank == 1
    rig.check_synchronised(gang.apply(example.tune))
    assert gang.apply(cluster) == nodes


def test_find_batch_size(gang):
    gang.check_batch_size(start=3072, most=16384, multiple_of=3072, kwargs={"steps": 2})


def test_a_lost_head_takes_a_new_cluster(gang):
    nodes, head = gang.apply(cluster), psutil.Process(gang.pids())
    daemons = head.children(recursive=True)
    with pytest.raises(relit.WorkerLost):
        gang.apply(os.kill, head.pid, signal.SIGKILL)
    again = gang.apply(cluster)
    assert len(again) == 2
    assert not again.keys() & nodes.keys()
    assert not any(daemon.is_running() for daemon in daemons)
