"""What the contract tests run on the ranks. It imports nothing that a bare worker lacks."""

import ctypes
import os
import secrets
import signal
import sys
import threading
import time

import relit

#: Tells processes apart where process ids repeat from pod to pod. It lasts as long as the process does.
PROCESS = secrets.token_hex(8)


def process():
    return PROCESS


def run(function, *args, **kwargs):
    """One deployment that can run any of the functions here."""
    return function(*args, **kwargs)


def rank():
    return relit.context().rank


def on_main_thread():
    return threading.current_thread() is threading.main_thread()


def announce_and_wait(words="waiting", seconds=300):
    print(words, flush=True)
    time.sleep(seconds)


def strike(how):
    if how == "raise":
        raise ValueError("struck")
    if how == "allocate":
        return bytearray(1 << 30)
    if how == "exit":
        os._exit(3)
    if how == "segfault":
        ctypes.string_at(0)
    if how == "abort":
        os.abort()
    os.kill(os.getpid(), getattr(signal, how))
    time.sleep(300)


def strike_one(how, victim=1):
    """The other ranks would wait for five minutes."""
    return strike(how) if rank() == victim else time.sleep(300)


def follow(script):
    """In each attempt, rank 1 does what the script says for that attempt. After the last, all return."""
    context = relit.context()
    if context.attempt >= len(script):
        return context
    return announce_and_wait() if script[context.attempt] == "wait" else strike_one(script[context.attempt])


def allocate(mib, label=None):
    return len(bytearray(mib << 20)) >> 20, label


class Counter:
    def __init__(self, start=0):
        self.count = start
        self.polls = 0

    def add(self, amount=1):
        self.count += amount
        return self.count

    def run(self, function, *args):
        return function(*args)

    def wait_for_poll(self):
        print("waiting for a poll", flush=True)
        while not self.polls:
            time.sleep(0.01)
        return self.polls

    def poll(self):
        self.polls += 1
        return self.count


def has_imported(module):
    return module in sys.modules


class Greedy:
    """Takes as many MiB to build as its compute's `BUILDING_MIB` says."""

    def __init__(self):
        bytearray(int(os.environ.get("BUILDING_MIB", "0")) << 20)

    def allocate(self, mib):
        return allocate(mib)
