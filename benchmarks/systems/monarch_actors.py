"""Monarch actors with the hand-written recovery. Each has a mesh of its own, so it is replaced alone."""

from __future__ import annotations

import monarch.actor
from monarch._rust_bindings.monarch_hyperactor.supervision import SupervisionError
from monarch.actor import Actor, endpoint, this_host

from benchmarks.systems import schedule, tuning


class Rank(Actor):
    def __init__(self, rank: int, world_size: int) -> None:
        self._tuned = tuning.TunedRank(rank, world_size)

    @endpoint
    def serve_store(self) -> int:
        return self._tuned.serve_store()

    @endpoint
    def train(self, *args: object) -> str | None:
        return self._tuned.train(*args)

    @endpoint
    def nothing(self) -> None:
        self._tuned.nothing()


def main() -> None:
    journal, ranks = schedule.arguments()
    monarch.actor.enable_transport("ipc")
    monarch.actor.unhandled_fault_hook = lambda failure: None  # by default a death ends the driver

    def spawn(rank: int) -> Rank:
        return this_host().spawn_procs().spawn("rank", Rank, rank, ranks)

    actors = [spawn(rank) for rank in range(ranks)]

    def train_all(*args: object) -> list[str | None]:
        futures = [actor.train.call_one(*args) for actor in actors]
        outcomes = []
        # The last rank is the one that dies: its replacement starts without waiting for the others.
        for rank in reversed(range(ranks)):
            try:
                outcomes.append(futures[rank].get(timeout=schedule.DEADLINE_S))
            except SupervisionError:
                actors[rank] = spawn(rank)
                outcomes.append(tuning.DIED)
        return outcomes

    def empty_call() -> None:
        for future in [actor.nothing.call_one() for actor in actors]:
            future.get(timeout=schedule.DEADLINE_S)

    port = actors[0].serve_store.call_one().get(timeout=schedule.DEADLINE_S)
    schedule.measure_training(journal, tuning.TunedDriver(port, train_all).train)
    schedule.measure_empty_call(journal, empty_call)


if __name__ == "__main__":
    main()
