"""The sweep benchmark's programs: `python -m benchmarks.systems.trials SYSTEM COUNT FILE`.

Each writes the trials' losses, and the time at which it had them all, to the file.
"""

from __future__ import annotations

import json
import os
import sys
import time
from pathlib import Path

RANKS, PARALLEL, STEPS = 2, 2, 20


def train(lr: float) -> float:
    """Ordinary DDP. Ray Train forms the process group itself."""
    import torch
    import torch.distributed as dist

    if not dist.is_initialized():
        dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    for _ in range(STEPS):
        batch = torch.randn(32, 256)
        loss = (model(batch) - batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


def on_relit(rates: list[float]) -> tuple[list[float], float]:
    import relit

    compute = relit.Compute(cpus=1, backend="local").distribute("pytorch", workers=RANKS)
    trials = relit.sweep(train, [{"lr": lr} for lr in rates], compute, parallel=PARALLEL)
    return [trial.result[0] for trial in trials], time.monotonic()


def on_tune(rates: list[float]) -> tuple[list[float], float]:
    from benchmarks.programs import require_only_loopback

    require_only_loopback()
    os.environ.update(RAY_TRAIN_HEALTH_CHECK_INTERVAL_S="0.1", TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1")
    import ray
    import ray.train
    import ray.tune
    from ray.train.torch import TorchTrainer

    def rank(config: dict[str, float]) -> float:
        return train(config["lr"])

    def trial(config: dict[str, float]) -> dict[str, float]:
        result = TorchTrainer(
            rank,
            train_loop_config=config,
            scaling_config=ray.train.ScalingConfig(num_workers=RANKS),
            run_config=ray.train.RunConfig(name=f"trial-{ray.tune.get_context().get_trial_id()}"),
        ).fit()
        return {"loss": result.return_value}

    # One CPU for each rank, and one for each trial's own actor.
    ray.init(
        address="local",
        num_cpus=PARALLEL * (RANKS + 1),
        num_gpus=0,
        resources={"TPU": 0},
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
    )
    try:
        results = ray.tune.Tuner(
            trial,
            param_space={"lr": ray.tune.grid_search(rates)},
            tune_config=ray.tune.TuneConfig(max_concurrent_trials=PARALLEL, reuse_actors=True),
            run_config=ray.tune.RunConfig(verbose=0),
        ).fit()
        losses = {result.config["lr"]: result.metrics["loss"] for result in results}
        return [losses[lr] for lr in rates], time.monotonic()
    finally:
        ray.shutdown()


SYSTEMS = {"relit": on_relit, "tune": on_tune}

if __name__ == "__main__":
    system, count, file = sys.argv[1:]
    losses, at = SYSTEMS[system]([0.1 * (number + 1) for number in range(int(count))])
    Path(file).write_text(json.dumps({"losses": losses, "at": at}))
