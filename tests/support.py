"""What tests of real processes have in common."""

import contextlib
import functools
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parent.parent


def missing(what):
    """Skip for lack of a testbed or framework. In CI that is a failure."""
    (pytest.fail if os.environ.get("RELIT_REQUIRE_TESTBEDS") == "1" else pytest.skip)(f"needs {what}")


@functools.cache
def gpu_count():
    import torch

    return torch.cuda.device_count()


def wait_until(condition, what, timeout_s=60):
    """The condition's first true value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout_s} s for {what}"
        time.sleep(0.02)
    return value


def alive(pids):
    """Those of the processes that have not ended."""
    found = []
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                found.append(pid)
    return found


def marked(name, value):
    """The processes that have inherited this variable, however they have been re-parented."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.pid != os.getpid() and process.environ().get(name) == value:
                found.append(process.pid)
    return alive(found)


def program_environment(**variables):
    """For a program that is to use this checkout's relit."""
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, **variables}


def start_program(folder, source, *arguments, name="program.py", env=None, **options):
    (folder / name).write_text(textwrap.dedent(source))
    return subprocess.Popen(
        [sys.executable, name, *arguments],
        cwd=folder,
        env=program_environment(**(env or {})),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )


def run_program(folder, source, *arguments, code=0, timeout_s=150, **options):
    """A user's script, run to its end. Returns all that it wrote."""
    with start_program(folder, source, *arguments, **options) as program:
        try:
            output = program.communicate(timeout=timeout_s)[0]
        finally:
            program.kill()
    assert program.returncode == code, output
    return output
