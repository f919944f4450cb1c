"""Every rank on a GPU of its own, on 4 nodes of 6. CI runs these with and without ConstrainDevices."""

import collections
from pathlib import Path

import pytest

import relit
from tests import support
from tests.slurm import cluster, work

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("testbed")]

EVERY_GPU = sorted((node, number) for node in cluster.NODES for number in range(6))


def launch(gpus, workers, name=None, **options):
    compute = relit.Compute(gpus=gpus, backend=relit.Slurm(**options)).distribute("spmd", workers=workers)
    return relit.fn(work.gpu, name=name).to(compute)


def devices(seen):
    return sorted((node, own) for node, own, *_ in seen)


@pytest.mark.parametrize(("gpus", "workers"), [(1, 24), (6, 4)])
def test_24_ranks_get_24_gpus(gpus, workers):
    with launch(gpus, workers, gpu_type="fake") as gpu:
        seen = gpu()
    assert devices(seen) == EVERY_GPU
    assert {visible for _, _, visible, _ in seen} == {gpus}


def test_two_gangs_of_12_run_side_by_side_even_on_the_same_nodes():
    options = {"flags": ["--ntasks-per-node=3"]}
    with launch(1, 12, "first", **options) as first, launch(1, 12, "second", **options) as second:
        seen = first() + second()
    assert devices(seen) == EVERY_GPU
    constrained = "ConstrainDevices=yes" in Path("/etc/slurm/cgroup.conf").read_text()
    assert {allowed for *_, allowed in seen} == {3 if constrained else 6}


def test_three_workers_fit_in_what_others_left_on_two_nodes(occupy):
    for node, gpus in zip(cluster.NODES, (5, 6, 4, 6), strict=True):
        occupy(f"--nodelist={node}", f"--gres=gpu:{gpus}", "--mem=10M")
    support.wait_until(lambda: len(cluster.jobs("running")) == 4, "the other jobs to start")
    with launch(1, 3) as gpu:
        assert devices(gpu()) == [("node1", 5), ("node3", 4), ("node3", 5)]


def test_workers_share_a_gpu_only_when_they_ask_for_a_fraction():
    with launch(0.5, 3) as gpu:
        assert sorted(collections.Counter(devices(gpu())).values()) == [1, 2]


def test_two_gangs_of_12_share_the_allocation_that_they_are_in(tmp_path):
    program = """
    import os, relit
    from tests.slurm import work

    def launch(name, workers):
        compute = relit.Compute(gpus=1, backend="slurm").distribute("spmd", workers=workers)
        return relit.fn(work.run, name=name).to(compute)

    if __name__ == "__main__":
        with launch("first", 10) as first, launch("second", 12) as second:
            first.to(first.compute.distribute("spmd", workers=12))
            print("devices:", sorted(seen[:2] for seen in first(work.gpu) + second(work.gpu)))
            print("in this job:", {job for job, *_ in first(work.where)} == {os.environ["SLURM_JOB_ID"]})
            try:
                launch("third", 1)
            except relit.ResourceNotAvailableError as error:
                print(error)
        with launch("fourth", 2) as fourth:
            print("afterwards:", len(fourth(work.gpu)))
    """
    output = cluster.run_in_job(tmp_path, program, "sbatch", "--nodes=4", "--gres=gpu:6", "--mem=2G")
    assert f"devices: {EVERY_GPU}" in output
    assert "in this job: True" in output
    assert "already uses 24 GPU(s)" in output
    assert "afterwards: 2" in output
