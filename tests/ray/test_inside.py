"""relit called from Ray's own tasks, actors and trials."""

import pytest

from tests.support import ROOT, run_program

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

HEAD = f"""
import os, time
import ray

def gpu(scale=1):
    return scale, os.environ["RELIT_TEST_RAY_NODE"], os.environ["CUDA_VISIBLE_DEVICES"]

def launch():
    import relit
    return relit.fn(gpu).to(relit.Compute(gpus=1, backend="ray").distribute("spmd", workers=2))

def groups():
    return [each for each in ray.util.placement_group_table().values() if each["state"] != "REMOVED"]

def connect():
    ray.init(runtime_env={{"env_vars": {{"PYTHONPATH": "{ROOT / "src"}"}}}})
"""


def test_a_task_gets_gpus_beside_its_own_and_a_killed_actors_gang_ends_at_once(cluster, tmp_path):
    program = """
@ray.remote(num_gpus=1)
def task():
    with launch() as remote:
        return len({gpu(), *remote()})

@ray.remote
class Holder:
    def hold(self):
        self.remote = launch()
        return self.remote()

if __name__ == "__main__":
    connect()
    print("different GPUs:", ray.get(task.remote()))
    holder = Holder.remote()
    ray.get(holder.hold.remote())
    print("held:", len(groups()))
    ray.kill(holder)
    deadline = time.monotonic() + 60
    while groups() and time.monotonic() < deadline:
        time.sleep(0.1)
    print("left while the job runs:", len(groups()))
"""
    output = run_program(tmp_path, HEAD + program, timeout_s=360)
    assert "different GPUs: 3" in output
    assert "held: 2" in output
    assert "left while the job runs: 0" in output


def test_each_tune_trial_gets_a_gang(cluster, tmp_path):
    program = """
def trial(config):
    with launch() as remote:
        return {"total": sum(each[0] for each in remote(config["scale"]))}

if __name__ == "__main__":
    from ray import tune
    connect()
    results = tune.Tuner(trial, param_space={"scale": tune.grid_search([1, 10])}).fit()
    print("totals:", sorted(each.metrics["total"] for each in results))
"""
    assert "totals: [2, 20]" in run_program(tmp_path, HEAD + program, timeout_s=360)
