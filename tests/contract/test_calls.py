import asyncio
import contextlib
import logging
import os
import re
import sys
import threading
import time

import pytest

import relit
from tests.contract import work


@pytest.fixture(scope="module")
def compute(site):
    image = relit.Image().set_env_vars({"FIRST": "a b", "SECOND": "${FIRST}:$UNSET:c"})
    compute = site.compute(image=image, env_vars={"NUMBER": 7, "ODD": "$(x) $$ 'q' \"é\""})
    return compute.distribute("spmd", workers=2, num_proc=2)


@pytest.fixture(scope="module")
def run(compute):
    with relit.fn(work.run).to(compute) as run:
        yield run


def test_results_come_in_rank_order_from_processes_that_stay(run):
    assert run(work.rank) == [0, 1, 2, 3]
    processes = run(work.process)
    assert len(set(processes)) == 4
    assert run(work.process) == processes


def test_ranks_get_the_variables_of_torchrun_and_kubetorch(run):
    seen = run(lambda: dict(os.environ))
    columns = ("RANK", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
    assert [" ".join(each[name] for name in columns) for each in seen] == [
        "0 0 0 4 2",
        "1 1 0 4 2",
        "2 0 1 4 2",
        "3 1 1 4 2",
    ]
    assert [each["POD_NAME"] for each in seen[::2]] == run.compute.pod_names()
    assert len({(each["MASTER_ADDR"], each["MASTER_PORT"]) for each in seen}) == 1
    assert {each["KT_SERVICE_NAME"] for each in seen} == {run.service_name}
    assert seen[3]["POD_IPS"].split(",") == [seen[0]["POD_IP"], seen[2]["POD_IP"]]


def test_the_users_variables_arrive_as_written(run):
    seen = run(lambda: [os.environ[name] for name in ("SECOND", "NUMBER", "ODD")])
    assert seen == [["a b::c", "7", "$(x) $$ 'q' \"é\""]] * 4


def test_context_names_the_call(run):
    first, second = run(relit.context), run(relit.context)
    assert [(each.rank, each.local_rank, each.world_size) for each in first] == [
        (rank, rank % 2, 4) for rank in range(4)
    ]
    assert {(each.call_id, each.attempt, each.probe) for each in first} == {(first[0].call_id, 0, False)}
    assert second[0].call_id != first[0].call_id


def test_a_call_runs_on_the_main_threads(run):
    assert run(work.on_main_thread) == [True] * 4


def test_workers_chooses_whole_workers(run):
    assert run(work.rank, workers=[1]) == [2, 3]
    assert run(work.rank, workers=["0"]) == run(work.rank, workers="any") == [0, 1]
    assert run(work.rank, workers="ready") == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="Worker index 10 out of range"):
        run(work.rank, workers=[10])
    with pytest.raises(ValueError, match="Invalid worker specification"):
        run(work.rank, workers=["nobody"])


def test_a_large_argument_is_writable_and_private_to_each_rank(run):
    def scribble(data):
        data[0] += work.rank()
        time.sleep(0.05)
        return data

    results = run(scribble, bytearray(8 << 20))
    assert [(len(each), each[0]) for each in results] == [(8 << 20, rank) for rank in range(4)]


def test_a_class_keeps_one_instance_on_each_rank_beside_a_function(run, compute):
    processes = run(work.process)
    counter = relit.cls(work.Counter).to(compute, init_args={"start": 10})
    assert counter.add(5) == [15] * 4
    assert counter.add(workers=[0]) == [16, 16]
    assert counter.add() == [17, 17, 16, 16]
    assert counter.run(work.process) == run(work.process) == processes
    assert counter.add(restart_procs=True) == [11] * 4
    assert set(run(work.process)).isdisjoint(processes)


def test_a_second_call_runs_beside_the_first(run, compute, background, output):
    counter = relit.cls(work.Counter).to(compute)
    waiting = background(counter.wait_for_poll)
    output.wait_for("waiting for a poll", 4)
    with pytest.raises(ValueError, match="struck"):
        counter.run(work.strike, "raise")
    assert not waiting.done()
    assert counter.poll() == [0] * 4
    assert waiting.result(60) == [1] * 4


def test_async_calls_overlap_and_can_be_cancelled(run, output):
    async def meet(count):
        arrivals = vars(work).setdefault("arrivals", [])
        arrivals.append(None)
        while len(arrivals) < count:
            await asyncio.sleep(0.01)
        return len(arrivals)

    async def main():
        met = await asyncio.gather(*(run(meet, 3, async_=True) for _ in range(3)))
        waiting = asyncio.ensure_future(run(work.announce_and_wait, async_=True))
        await asyncio.to_thread(output.wait_for, "waiting", 4)
        waiting.cancel()
        await asyncio.wait([waiting])
        return met

    assert asyncio.run(main()) == [[3] * 4] * 3
    assert run(work.on_main_thread) == [True] * 4


@pytest.mark.parametrize("fails", [False, True])
def test_all_output_is_shown_with_its_rank_before_the_call_ends(run, output, fails):
    def chatter():
        import ctypes

        for line in range(300):
            print("line", line)
        print("complaint", file=sys.stderr)
        logging.getLogger("mine").info("record")
        ctypes.CDLL(None).printf(b"from C, unfinished")
        if fails:
            raise KeyError

    with pytest.raises(KeyError) if fails else contextlib.nullcontext() as failure:
        run(chatter)
    for rank in [failure.value.fault.rank] if fails else range(4):
        prefix = f"({run.compute.pod_names()[rank // 2]}) [rank {rank}] "
        lines = re.findall(f"^{re.escape(prefix)}(.*)$", output.text, re.MULTILINE)
        assert [line for line in lines if line.startswith("line")] == [f"line {n}" for n in range(300)]
        assert {"complaint", "record", "from C, unfinished"} <= set(lines)


def test_stream_logs_can_be_turned_off(run, output):
    run(print, "hidden", stream_logs=False)
    run(print, "shown")
    assert (output.text.count("hidden"), output.text.count("shown")) == (0, 4)


def test_what_cannot_travel_is_named_and_the_gang_goes_on(run):
    processes = run(work.process)
    with pytest.raises(TypeError, match=r"argument cannot be sent.*lock"):
        run(print, threading.Lock())
    with pytest.raises(TypeError, match=r"result, of type lock, cannot be sent back"):
        run(lambda: threading.Lock())
    with pytest.raises(NotImplementedError, match="cannot be pickled or sent"):
        run(print, run)
    assert run(work.process) == processes
