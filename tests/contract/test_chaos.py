"""Training through a storm of faults. RELIT_CHAOS_FAULTS and RELIT_CHAOS_SEED make it longer or other."""

import collections
import contextlib
import os
import random
import re
import secrets
import signal
import threading
import time

import psutil
import pytest

import relit
from tests.contract import chaos
from tests.support import start_program

FAULTS = int(os.environ.get("RELIT_CHAOS_FAULTS", 10))
SEED = int(os.environ.get("RELIT_CHAOS_SEED", 0))
#: The longest that one attempt and its recovery may take.
STALL_S = 180


def stop_for(agent, seconds):
    """To all others, a stopped agent is a host behind a broken link. It may come back after its successor."""

    def wake():
        with contextlib.suppress(psutil.NoSuchProcess):
            agent.send_signal(signal.SIGCONT)

    agent.send_signal(signal.SIGSTOP)
    waking = threading.Timer(seconds, wake)
    waking.daemon = True
    waking.start()


def refuse_writes_for(agent, seconds):
    """No file on the host can grow. tests/local/test_full_disk.py fills a real disk."""

    def limit(process, size):
        with contextlib.suppress(psutil.NoSuchProcess):
            hard = process.rlimit(psutil.RLIMIT_FSIZE)[1]
            process.rlimit(psutil.RLIMIT_FSIZE, (hard if size is None else size, hard))
            for child in process.children():
                limit(child, size)

    limit(agent, 0)
    freeing = threading.Timer(seconds, limit, (agent, None))
    freeing.daemon = True
    freeing.start()


def strike_from_outside(site, remote, how, worker):
    line = remote._binding.gang.line
    if how == "drop":
        line._loop.call_soon_threadsafe(lambda: line._peer.close())
    elif how == "delay":
        stop_for(site.agent_of(remote, worker), 1.0)
    elif how == "disk":
        refuse_writes_for(site.agent_of(remote, worker), 5.0)
    elif how == "partition":
        stop_for(site.agent_of(remote, worker), 40.0)
    else:
        getattr(site, how)(remote, worker)


@pytest.mark.slow
@pytest.mark.timeout(300 + 30 * FAULTS)
def test_every_fault_is_named_rightly_and_the_weights_end_as_if_there_were_none(site, background, output):
    compute = site.compute(grace_period=10).distribute("pytorch", workers=2)
    recovery = relit.Recovery(restarts=10 * FAULTS, retry_on=relit.OutOfMemory, hang_timeout=4)
    draw, steps, outside = random.Random(SEED), 10 * FAULTS, collections.Counter()
    with relit.fn(chaos.train).to(compute, recovery=recovery) as remote:
        running = background(remote, steps, SEED, FAULTS)
        seen, seen_at = 0, time.monotonic()
        while not running.done():
            assert time.monotonic() - seen_at < STALL_S, f"it hangs after {remote.attempts}"
            time.sleep(0.02)
            if len(remote.attempts) == seen:
                continue
            seen, seen_at = len(remote.attempts), time.monotonic()
            how, worker = draw.choice([*chaos.OUTSIDE, "drop", *[None] * 10]), draw.randrange(2)
            time.sleep(draw.uniform(0, 0.1))
            if how and seen < FAULTS - 1 and compute.is_up() and remote._binding.gang.is_whole:
                strike_from_outside(site, remote, how, worker)
                outside[how] += 1
        weights, attempts = running.result(), remote.attempts
        inside = collections.Counter(re.findall(r"struck: (\w+)", output.text))
        reference = remote(steps, SEED, 0)[0]

    named = collections.Counter(attempt.fault.kind for attempt in attempts if attempt.fault)
    caused = collections.Counter(
        {**chaos.INSIDE, **chaos.OUTSIDE}[how] for how in (inside + outside).elements()
    )
    print(f"struck {dict(inside + outside)}; named {dict(named)}")
    assert named.total() >= FAULTS
    assert named <= caused, [
        attempt.fault for attempt in attempts if attempt.fault and attempt.fault.kind in named - caused
    ]
    assert set(weights) == {reference}


CLIENT = """
    import contextlib, itertools, sys
    import relit

    name, life, steps = sys.argv[1], sys.argv[2], int(sys.argv[3])
    remote = relit.Fn.from_name(name)
    with contextlib.suppress(LookupError, relit.WorkerLost):
        remote.pending_result()
    print("connected", flush=True)
    for number in itertools.count():
        with contextlib.suppress(relit.WorkerLost):
            results = remote(f"{life} {number}", steps, "storm", stream_logs=False)
            if results[0][0] == steps:
                sys.exit(print("ended with", results))
"""


@pytest.mark.slow
@pytest.mark.timeout(300 + 10 * FAULTS)
def test_killed_clients_lose_no_step_and_run_no_call_twice(site, tmp_path):
    name, draw, kills = f"storm-{secrets.token_hex(3)}", random.Random(SEED), FAULTS // 2
    steps, compute = 25 * kills, site.compute().distribute("pytorch", workers=2)
    remote = relit.fn(chaos.train_on, name=name).to(compute)
    try:
        for life in range(kills + 1):
            arguments = name, f"{SEED} {life}", str(steps)
            with start_program(tmp_path, CLIENT, *arguments, env=site.environment) as client:
                try:
                    if life == kills:
                        output = client.communicate(timeout=STALL_S + steps)[0]
                    else:
                        # The output of the call that the last client left may come first.
                        assert "connected\n" in iter(client.stdout.readline, "")
                        time.sleep(draw.uniform(0, 0.4))
                        assert client.poll() is None, client.stdout.read()
                finally:
                    client.kill()
        reference = relit.fn(chaos.train).to(compute)(steps, SEED, 0)[0]
    finally:
        remote.teardown()
    assert f"ended with {[(steps, reference)] * 2}" in output
