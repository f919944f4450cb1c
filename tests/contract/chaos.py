"""Faults that strike at random moments, from a seed. Each is announced, so a test can tell what fired."""

import os
import random
import signal
import threading
import time
from pathlib import Path

import torch.distributed as dist

import relit
from tests.contract import training, work

#: Each strike from inside a rank, and the kind of fault that it causes. Killing the template causes none.
INSIDE = {
    "allocate": "host_oom",
    "SIGKILL": "crash",
    "segfault": "crash",
    "SIGSTOP": "hang",
    "SIGTERM": "preempted",
    "template": None,
}
#: Those from outside. A dropped or delayed connection causes none, and nor does a full disk.
OUTSIDE = {
    "lose": "crash",
    "preempt": "preempted",
    "partition": "crash",
    "drop": None,
    "delay": None,
    "disk": None,
}
#: The calls that this process has been in.
tickets = set()


def strike_later(how, delay_s):
    """The fuse may burn on after this attempt has ended, and go off in the recovery or the next attempt."""

    def fire():
        # In one write, or the main thread's output can land inside it.
        os.write(1, f"struck: {how}\n".encode())
        if how == "allocate":
            work.must_allocate = True
        elif how == "template":
            if b"relit.rank.template" in Path(f"/proc/{os.getppid()}/cmdline").read_bytes():
                os.kill(os.getppid(), signal.SIGKILL)
        elif how == "segfault":
            work.strike(how)
        else:
            os.kill(os.getpid(), getattr(signal, how))

    fuse = threading.Timer(delay_s, fire)
    fuse.daemon = True
    fuse.start()


def train(steps, seed, stormy_attempts, **options):
    """Each of the first attempts lights fuses and never finishes. Then the storm passes."""
    here = relit.context()
    draw = random.Random(f"{seed} {here.attempt}")
    stormy = here.attempt < stormy_attempts
    if stormy:
        fatal = draw.choice([how for how, kind in INSIDE.items() if kind])
        for how in (fatal, draw.choice(list(INSIDE)))[: draw.choice([1, 1, 2])]:
            victim, delay_s = draw.randrange(here.world_size), draw.uniform(0, 0.4)
            if victim == here.rank:
                strike_later(how, delay_s)
    run = training.Trainer(width=32, **options)
    while stormy or run.state.step < steps:
        if vars(work).pop("must_allocate", False):
            bytearray(1 << 50)
        run.fit(min(steps, run.state.step + 1))
        dist.barrier()
        time.sleep(0.01 * stormy)
    return training.digest(run.weights())


def train_on(ticket, steps, name):
    """Up to five more steps of a run that the gang keeps. One call in three kills a rank."""
    assert ticket not in tickets, "a call ran twice"
    tickets.add(ticket)
    here, draw = relit.context(), random.Random(ticket)
    run = training.Trainer(width=32, name=name)
    doomed = run.state.step < steps and draw.randrange(3 * here.world_size) == here.rank
    if doomed:
        threading.Timer(draw.uniform(0, 0.05), training.die).start()
    ended = run.fit(min(steps, run.state.step + 5), pause_s=0.02)
    time.sleep(300 * doomed)
    return ended["step"], training.digest(ended["weights"])
