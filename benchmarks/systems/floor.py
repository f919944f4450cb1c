"""The floor: a bare pool of forks on pipes, with the hand-written recovery and nothing else."""

from __future__ import annotations

import multiprocessing
from multiprocessing.connection import Connection, wait

from benchmarks import workload
from benchmarks.systems import schedule, tuning


def serve(pipe: Connection, rank: int, world_size: int) -> None:
    tuned = tuning.TunedRank(rank, world_size)
    while True:
        method, args = pipe.recv()
        pipe.send(getattr(tuned, method)(*args))


def fork(rank: int, world_size: int) -> Connection:
    ours, theirs = multiprocessing.Pipe()
    context = multiprocessing.get_context("fork")
    context.Process(target=serve, args=(theirs, rank, world_size), daemon=True).start()
    theirs.close()
    return ours


def main() -> None:
    journal, ranks = schedule.arguments()
    tuning.import_torch()
    pipes = [fork(rank, ranks) for rank in range(ranks)]

    def train_all(*args: object) -> list[str | None]:
        for pipe in pipes:
            pipe.send(("train", args))
        outcomes = []
        pending = list(pipes)
        while pending:
            ready = wait(pending, schedule.DEADLINE_S)
            if not ready:
                raise TimeoutError("a rank did not answer")
            for pipe in ready:
                pending.remove(pipe)
                try:
                    outcomes.append(pipe.recv())
                except EOFError:
                    rank = pipes.index(pipe)
                    pipes[rank] = fork(rank, ranks)
                    outcomes.append(tuning.DIED)
        return outcomes

    # These reads have only the whole program's deadline: a poll before each would raise the floor.
    def call(targets: list[Connection], method: str) -> list:
        for pipe in targets:
            pipe.send((method, ()))
        return [pipe.recv() for pipe in targets]

    [port] = call(pipes[:1], "serve_store")
    schedule.measure(journal, tuning.TunedDriver(port, train_all).train, lambda: call(pipes, "nothing"))

    copy = workload.give().copy()

    def copy_array(*_: object) -> object:
        copy[:] = workload.give()
        return copy

    schedule.measure_arrays(journal, copy_array, copy_array)


if __name__ == "__main__":
    main()
