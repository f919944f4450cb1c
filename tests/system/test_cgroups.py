"""The files of cgroup version 2."""

import pytest

from relit.system import cgroups


@pytest.fixture
def job(tmp_path, monkeypatch):
    """A job's limit, with no limit on the task within it."""
    task = tmp_path / "task"
    task.mkdir()
    for folder, limit, kills in ((tmp_path, 1000, 5), (task, "max", 2)):
        for name, text in {
            "max": limit,
            "high": "max",
            "current": 400,
            "stat": "anon 300\nfile 100\nshmem 30\ninactive_file 50\nactive_file 20",
            "events": f"low 0\nhigh 0\nmax 9\noom 7\noom_kill {kills}\noom_group_kill 0",
        }.items():
            (folder / f"memory.{name}").write_text(f"{text}\n")
    monkeypatch.setattr(cgroups, "_folders", lambda: [task, tmp_path])
    return tmp_path


def test_the_limit_may_be_an_ancestors_and_the_kills_are_our_own(job):
    assert (cgroups.memory_limit_bytes(), cgroups.free_bytes(), cgroups.oom_kills()) == (1000, 670, 2)


def test_memory_beyond_the_throttle_is_not_free(job):
    (job / "memory.high").write_text("600\n")
    assert (cgroups.memory_limit_bytes(), cgroups.free_bytes()) == (1000, 270)
