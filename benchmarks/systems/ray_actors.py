"""Ray actors with the hand-written recovery. Only a dead actor is replaced."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import ray

from benchmarks.programs import require_only_loopback
from benchmarks.systems import schedule, tuning


@contextlib.contextmanager
def cluster(ranks: int) -> Iterator[None]:
    require_only_loopback()
    # The actors take every CPU, so Ray keeps no idle worker.
    ray.init(
        address="local",
        num_cpus=ranks,
        num_gpus=0,
        resources={"TPU": 0},
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
    )
    try:
        yield
    finally:
        ray.shutdown()


def main() -> None:
    journal, ranks = schedule.arguments()
    with cluster(ranks):
        measure(journal, ranks)


def measure(journal: str, ranks: int) -> None:
    actor_class = ray.remote(num_cpus=1, enable_task_events=False)(tuning.TunedRank)
    actors = [actor_class.remote(rank, ranks) for rank in range(ranks)]

    def train_all(*args: object) -> list[str | None]:
        pending = {actor.train.remote(*args): rank for rank, actor in enumerate(actors)}
        outcomes = []
        while pending:
            ready, _ = ray.wait(list(pending), timeout=schedule.DEADLINE_S)
            if not ready:
                raise TimeoutError("an actor did not answer")
            rank = pending.pop(ready[0])
            try:
                outcomes.append(ray.get(ready[0]))
            except ray.exceptions.RayActorError:
                actors[rank] = actor_class.remote(rank, ranks)
                outcomes.append(tuning.DIED)
        return outcomes

    def empty_call() -> None:
        ray.get([actor.nothing.remote() for actor in actors], timeout=schedule.DEADLINE_S)

    port = ray.get(actors[0].serve_store.remote(), timeout=schedule.DEADLINE_S)
    schedule.measure(journal, tuning.TunedDriver(port, train_all).train, empty_call)

    def send(array: object) -> None:
        stored = ray.put(array)
        ray.get([actor.take.remote(stored) for actor in actors], timeout=schedule.DEADLINE_S)

    schedule.measure_arrays(
        journal, send, lambda: ray.get(actors[0].give.remote(), timeout=schedule.DEADLINE_S)
    )


if __name__ == "__main__":
    main()
