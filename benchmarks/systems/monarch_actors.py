"""Monarch actors with the hand-written recovery. Only a dead actor is replaced."""

from __future__ import annotations

import monarch.actor
from monarch._rust_bindings.monarch_hyperactor.supervision import SupervisionError
from monarch.actor import Actor, current_rank, endpoint, this_host

from benchmarks.systems import schedule, tuning


class Rank(Actor):
    def __init__(self, first_rank: int, world_size: int) -> None:
        self._tuned = tuning.TunedRank(first_rank + current_rank().rank, world_size)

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

    def spawn(first_rank: int, count: int) -> Rank:
        return this_host().spawn_procs({"rank": count}).spawn("rank", Rank, first_rank, ranks)

    # A mesh cannot take a new member, so training goes to each actor singly. The empty call is timed
    # before any death, on the whole mesh, which is about a quarter faster.
    mesh = spawn(0, ranks)
    actors = [mesh.slice(rank=rank) for rank in range(ranks)]

    def train_all(*args: object) -> list[str | None]:
        futures = [actor.train.call_one(*args) for actor in actors]
        outcomes = []
        # The last rank is the one that dies: its replacement starts without waiting for the others.
        for rank in reversed(range(ranks)):
            try:
                outcomes.append(futures[rank].get(timeout=schedule.DEADLINE_S))
            except SupervisionError:
                actors[rank] = spawn(rank, 1)
                outcomes.append(tuning.DIED)
        return outcomes

    def empty_call() -> None:
        mesh.nothing.call().get(timeout=schedule.DEADLINE_S)

    port = actors[0].serve_store.call_one().get(timeout=schedule.DEADLINE_S)
    schedule.measure(journal, tuning.TunedDriver(port, train_all).train, empty_call)


if __name__ == "__main__":
    main()
