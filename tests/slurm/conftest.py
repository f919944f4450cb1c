import concurrent.futures
import os
import shutil

import pytest

from tests import support
from tests.slurm import cluster


@pytest.fixture
def testbed():
    """An idle cluster, which relit must leave idle."""
    cluster.require()
    before = set(cluster.leftovers())
    yield
    try:
        support.wait_until(lambda: set(cluster.leftovers()) <= before, "the gang to leave nothing behind")
    finally:
        if jobs := cluster.jobs():
            cluster.run("scancel", *jobs)


@pytest.fixture
def occupy(testbed):
    """Submits somebody else's job."""
    jobs = []
    yield lambda *flags: jobs.append(cluster.occupy(*flags)) or jobs[-1]
    if jobs:
        cluster.run("scancel", "--quiet", *jobs)


@pytest.fixture
def background():
    pool = concurrent.futures.ThreadPoolExecutor(4)
    yield pool.submit
    pool.shutdown(wait=False)


@pytest.fixture
def shim(tmp_path, monkeypatch):
    """Puts a shell script on the PATH. In it, $REAL is the command that it hides."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")

    def make(name, body):
        (folder / name).write_text(f"#!/bin/bash\nREAL={shutil.which(name)}\n{body}\n")
        (folder / name).chmod(0o755)

    return make
