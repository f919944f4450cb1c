"""Training through a storm of faults. RELIT_CHAOS_FAULTS and RELIT_CHAOS_SEED make it longer or other."""

import collections
import os
import random
import re
import time

import pytest

import relit
from tests.contract import chaos, training

FAULTS = int(os.environ.get("RELIT_CHAOS_FAULTS", 10))
SEED = int(os.environ.get("RELIT_CHAOS_SEED", 0))
#: The longest that one attempt and its recovery may take.
STALL_S = 180


def strike_from_outside(site, remote, how, worker):
    if how == "drop":
        line = remote._binding.gang.line
        line._loop.call_soon_threadsafe(lambda: line._peer.close())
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
            how, worker = draw.choice([*chaos.OUTSIDE, "drop", *[None] * 8]), draw.randrange(2)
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
    assert {training.digest(each) for each in weights} == {training.digest(reference)}
