"""The classifier's answers: kinds, sizes, origins and advice."""

import json
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from relit.faults.advice import advice_for
from relit.faults.diagnose import diagnose, poisons_process, prepare
from relit.faults.fault import Fault, Kind
from relit.faults.patterns import PATTERNS

GIB = 1 << 30


def size(text):
    if text == "-":
        return None
    return round(float(text[:-1]) * 1024 ** " KMG".index(text[-1])) if text[-1] in "KMG" else int(text)


def load_cases():
    for block in Path(__file__).with_name("test_diagnose_cases.txt").read_text("utf-8").split("\n== ")[1:]:
        header, text = block.strip("\n").split("\n", 1)
        kind, requested, capacity = [*header.split(), "-", "-"][:3]
        yield pytest.param(text, (kind, size(requested), size(capacity)), id=f"{kind}-{text[:40]}")


def prefixed(prefix):
    return lambda text: "\n".join(prefix + line for line in text.split("\n"))


def wrapped(text):
    return "\n".join(
        part
        for line in text.split("\n")
        for part in textwrap.wrap(line, 72, break_long_words=False, break_on_hyphens=False)
    )


BAR = " 40%|████      | 4/10 [00:02<00:03,  2.00it/s]"
DRESSINGS = {
    "as it is": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "colour": lambda text: re.sub(r"\d+|Error", "\x1b[1;31m\\g<0>\x1b[0m", text),
    "rank": prefixed("[rank3]: "),
    "srun label": prefixed(" 3: "),
    "container time": prefixed("2025-02-02T10:00:00.123456789Z stderr F "),
    "ray": prefixed("\x1b[36m(RayTrainWorker pid=41, ip=192.0.2.7)\x1b[0m "),
    "progress bar": lambda text: f"{BAR}\r{BAR}{text}",
    "json string": json.dumps,
    "json lines": lambda text: "\n".join(
        json.dumps({"log": line + "\n", "stream": "stderr"}) for line in text.split("\n")
    ),
    "wrapped": wrapped,
    "wrapped with times": lambda text: prefixed("[10:00:00] ")(wrapped(text)),
    "utf-16": lambda text: text.encode("utf-16"),
    "in a long log": lambda text: "step 1 loss 0.5\n" * 300 + text + "\nINFO done" * 300,
}


@pytest.mark.parametrize(("text", "expected"), list(load_cases()))
def test_known_messages_however_they_are_dressed(text, expected):
    faults = {name: diagnose(dress(text)) for name, dress in DRESSINGS.items()}
    answers = {name: (f.kind, f.requested_bytes, f.capacity_bytes) for name, f in faults.items()}
    assert answers == dict.fromkeys(DRESSINGS, expected)
    assert len({fault.advice for fault in faults.values()}) == 1


def out_of_memory(requested, free, allocated, cached, processes=""):
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {requested:.2f} GiB. GPU 0 has a "
        f"total capacity of 40.00 GiB of which {free:.2f} GiB is free. {processes}Of the allocated memory "
        f"{allocated:.2f} GiB is allocated by PyTorch, and {cached:.2f} GiB is reserved by PyTorch but "
        "unallocated. If reserved but unallocated memory is large try to avoid fragmentation."
    )


@pytest.mark.parametrize("dressing", DRESSINGS)
def test_the_message_is_the_programs_own_line(dressing):
    line = out_of_memory(2, 1, 38, 0.1)
    log = f'Traceback (most recent call last):\n  File "a.py", line 1, in f\n    f()\n{line}'
    assert diagnose(DRESSINGS[dressing](log)).message == line


@pytest.mark.parametrize("gap", ["\n", "\n[rank1]: ", " \r\n", "   │\n│ ", "  train.py:41\n      "])
def test_a_phrase_is_found_across_a_line_break_in_a_long_log(gap):
    log = "step 1 loss 0.5\n" * 500 + f"[rank1]: the step was cancelled due to{gap}time limit"
    assert diagnose(log).kind == "time_limit"


def test_a_message_in_a_rich_box_is_read_and_the_source_beside_it_is_not():
    rows = ["  7 │ except MemoryError:", "  8 │     log('hip out of memory')", ""]
    rows += textwrap.wrap(out_of_memory(2, 1, 38, 0.1), 60)
    fault = diagnose("\n".join(f"│ {row:60} │" for row in rows))
    assert (fault.kind, fault.requested_bytes, fault.capacity_bytes) == ("device_oom", 2 * GIB, 40 * GIB)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (out_of_memory(2, 1, 38, 0.1), "batch or the model is too large"),
        (out_of_memory(50, 39, 0, 0), "larger than the whole GPU"),
        (out_of_memory(2, 1, 28, 10), "fragmented"),
        (out_of_memory(2, 1, 9, 0.1), "sharing one GPU"),
        (out_of_memory(2, 1, 32, 0, "Process 7 has 33 GiB memory in use. " * 2), "sharing one GPU"),
        (out_of_memory(2, 1, 9, 0, "Process 7 has 39.00 GiB memory in use. "), "outside PyTorch"),
        (
            "CUDA out of memory. Tried to allocate 90.00 MiB (GPU 0; 16.00 GiB total capacity; 3.00 GiB "
            "already allocated; 20.00 MiB free; 3.10 GiB reserved in total by PyTorch)",
            "sharing one GPU",
        ),
        ("MemoryError: ", "main memory"),
        ("Killed", "out-of-memory killer"),
    ],
)
def test_advice_tells_the_causes_of_an_out_of_memory_apart(text, words):
    assert words in diagnose(text).advice


def test_every_kind_but_other_has_advice():
    assert [kind for kind in Kind if advice_for(kind) is None] == [Kind.OTHER]


def test_the_root_cause_is_found_in_any_order_of_ranks():
    lines = [
        "[rank0]: RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:41",
        "[rank1]: RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:81] Timed out waiting 5ms",
        "W0202 api.py:897] Sending process 9 closing signal SIGTERM",
        "E0202 api.py:869] failed (exitcode: -9) local_rank: 3 (pid: 9)",
    ]
    for cause, kind in (("MemoryError", "host_oom"), ("IndexError: no such row", "other")):
        for at in range(len(lines) + 1):
            fault = diagnose("\n".join([*lines[:at], f"[rank2]: {cause}", *lines[at:]]))
            assert (fault.kind, fault.rank, fault.message) == (kind, 2, cause)


@pytest.mark.parametrize(
    ("text", "rank", "host"),
    [
        ("[default1]:[rank9]: MemoryError", 9, None),
        ("gpu-7: [1,5]<stderr>:MemoryError", 5, "gpu-7"),
        ("(Worker pid=4, ip=192.0.2.7) MemoryError", None, "192.0.2.7"),
        ("srun: error: n4: task 6: Killed", 6, "n4"),
        (
            "Root Cause (first observed failure):\n  host : n4\n  rank : 9 (local_rank: 1)\n  exitcode : -11",
            9,
            "n4",
        ),
        ("failed (exitcode: -11) local_rank: 1 (pid: 9)", None, None),
    ],
)
def test_rank_and_host(text, rank, host):
    fault = diagnose(text)
    assert (fault.rank, fault.host) == (rank, host)


@pytest.mark.parametrize("text", ["", b"", "\n\n", "epoch 1 val_error: 0.3 memory 3 GiB timeout=30\n" * 200])
def test_text_without_an_error_has_no_message(text):
    assert diagnose(text) == Fault(Kind.OTHER)


@pytest.mark.parametrize(
    "line", ["KeyError: 'x'", "ERROR no such data set", "StopIteration: ", "MyProblem: no"]
)
def test_an_unknown_error_keeps_its_line(line):
    log = f'Traceback (most recent call last):\n  File "a.py", line 1, in f\n    f()\n{line}'
    assert diagnose(log) == Fault(Kind.OTHER, message=line.rstrip(": "))


def test_an_exception_object_is_refused_with_the_way_out():
    with pytest.raises(TypeError, match="str or bytes, not MemoryError"):
        diagnose(MemoryError())


@pytest.mark.parametrize(
    ("text", "poisoned"),
    [
        ("AcceleratorError: CUDA error: an illegal memory access was encountered", True),
        ("RuntimeError: CUDA error: device-side assert triggered", True),
        ("RuntimeError: CUDA error: uncorrectable ECC error encountered", True),
        ("RuntimeError: cuda runtime error (710) : unknown", True),
        ("RuntimeError: CUDA error: 911", True),
        ("RuntimeError: could not create a primitive", True),
        ("RuntimeError: could not create a primitive descriptor for a matmul", False),
        ("RuntimeError: CUDA error: 7000", False),
        (
            "RuntimeError: CUDA error: out of memory\nCompile with DSA to enable device-side assertions.",
            False,
        ),
        ("ValueError: misaligned address in the label file", False),
    ],
)
def test_which_errors_poison_a_process(text, poisoned):
    assert poisons_process(text) is poisoned


@pytest.mark.parametrize(
    ("program", "kind"),
    [
        ("bytearray(1 << 60)", "host_oom"),
        ("import ctypes; ctypes.string_at(0)", "crash"),
        ("import os; os.abort()", "crash"),
        ("try: 1 / 0\nexcept MemoryError: pass", "other"),
    ],
)
def test_the_output_of_a_real_process(program, kind, tmp_path):
    program = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n" + program
    run = subprocess.run([sys.executable, "-Xfaulthandler", "-c", program], capture_output=True, cwd=tmp_path)
    assert run.returncode != 0
    fault = diagnose(run.stderr)
    assert fault.kind == kind
    assert fault.message


def test_the_table_can_match():
    prepare()
    for pattern in PATTERNS:
        re.compile(pattern.then)
        for words in filter(None, (pattern.phrases, pattern.near, pattern.unless)):
            assert words == words.lower()
            assert "  " not in words
            assert all(words.split("|"))
