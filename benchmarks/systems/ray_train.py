"""Ray Train, which starts its worker group again after each fault."""

from __future__ import annotations

import os
from pathlib import Path

from benchmarks import workload
from benchmarks.systems import ray_actors, schedule, torchrun_worker


def train_loop(config: dict[str, str]) -> None:
    import ray.train

    lives = Path(f"{config['journal']}.lives-{ray.train.get_context().get_world_rank()}")
    with lives.open("a") as file:
        file.write(".")
    torchrun_worker.live(config["journal"], restarts=lives.stat().st_size - 1)


def main() -> None:
    journal, ranks = schedule.arguments()
    # By default it looks at its workers every 2 s.
    os.environ["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] = "0.05"
    with ray_actors.cluster(ranks):
        from ray.train import FailureConfig, RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer

        TorchTrainer(
            train_loop,
            train_loop_config={"journal": journal},
            scaling_config=ScalingConfig(num_workers=ranks),
            run_config=RunConfig(failure_config=FailureConfig(max_failures=len(workload.FAULTS))),
        ).fit()


if __name__ == "__main__":
    main()
