"""What runs in Ray's own processes. It travels by value to nodes that may lack relit, so it imports none.

Ray keeps a placement group until the whole job ends, or for ever if it is detached. So each group removes
itself when nothing uses it: its keeper does that, and a janitor if the keeper is killed.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

NAMESPACE = "relit"
#: In an agent's command line, these stand for what only the node knows.
FOLDER, ADDRESS, PYTHON = "@folder@", "@address@", "@python@"
#: How long a granted group waits for a client to use it.
UNCLAIMED_S = 120.0

_DRAIN_POLL_S = 1.0
_LAST_WORDS = 4000


def actor_options(group: Any, bundle: dict[str, float]) -> dict[str, Any]:
    """For an actor that takes all of the group's first bundle."""
    own = dict(bundle)
    return {
        "num_cpus": own.pop("CPU", 0),
        "num_gpus": own.pop("GPU", 0),
        "memory": own.pop("memory", None),
        "resources": own,
        "scheduling_strategy": PlacementGroupSchedulingStrategy(group, 0),
        "namespace": NAMESPACE,
    }


class Janitor:
    """Asks for a bundle, so it starts only once that is granted and free. Then it removes the group."""

    def __init__(self, group: Any, after_s: float) -> None:
        time.sleep(after_s)
        ray.util.remove_placement_group(group)


def post_janitor(group: Any, bundle: dict[str, float], after_s: float) -> None:
    options = {**actor_options(group, bundle), "name": f"janitor/{group.id.hex()}", "lifetime": "detached"}
    ray.remote(Janitor).options(**options).remote(group, after_s)


def dismiss_janitor(group: Any) -> None:
    """Ray leaves an actor pending for ever if its group is removed while it is being placed."""
    with contextlib.suppress(ValueError):
        ray.kill(ray.get_actor(f"janitor/{group.id.hex()}", namespace=NAMESPACE))


class Keeper:
    """Holds one worker's resources, runs its agent, and passes on Ray's notice that the node is draining."""

    def __init__(self, group: Any, bundle: dict[str, float]) -> None:
        self._group = group
        self._agent: subprocess.Popen[bytes] | None = None
        self._facts: dict[str, Any] | None = None
        self._ending: dict[str, Any] = {"code": None, "words": "", "drained": False}
        self._called, self._started, self._ended = threading.Event(), threading.Event(), threading.Event()
        post_janitor(group, bundle, 0.0)
        threading.Thread(target=self._leave_when_done, daemon=True).start()

    def keep(self, command: list[str], files: dict[str, bytes], unset: dict[str, str]) -> None:
        """Run the agent to its end. `unset` has variables to leave out if Ray gave them that value."""
        self._called.set()
        folder = None
        try:
            folder = Path(tempfile.mkdtemp(prefix="relit-"))
            for name, data in files.items():
                (folder / name).write_bytes(data)
            with tempfile.TemporaryFile() as log:
                self._run(command, folder, unset, log)
                size = os.fstat(log.fileno()).st_size
                words = os.pread(log.fileno(), _LAST_WORDS, max(0, size - _LAST_WORDS))
                self._ending["words"] = words.decode(errors="replace").strip()
        except OSError as error:
            self._ending["words"] = str(error)
        finally:
            if folder:
                shutil.rmtree(folder, ignore_errors=True)
            self._started.set()
            self._ended.set()

    def facts(self) -> dict[str, Any] | None:
        """How to reach the agent, once it listens. None if it has ended."""
        self._started.wait()
        return None if self._ended.is_set() else self._facts

    def ending(self) -> dict[str, Any]:
        """How the agent ended, once it has."""
        self._ended.wait()
        return self._ending

    def stop(self, patience_s: float) -> None:
        """Return once the agent has ended its ranks, so that their GPUs are free when Ray is told so."""
        for number in (signal.SIGINT, signal.SIGKILL):
            if self._agent:
                self._agent.send_signal(number)
                self._ended.wait(patience_s)

    def _run(self, command: list[str], folder: Path, unset: dict[str, str], log: Any) -> None:
        context, address = ray.get_runtime_context(), ray.util.get_node_ip_address()
        for mark, value in {FOLDER: folder, ADDRESS: address, PYTHON: sys.executable}.items():
            command = [word.replace(mark, str(value)) for word in command]
        command[-1] = json.dumps({**json.loads(command[-1]), "owner_pid": os.getpid()})
        key = (folder / "key").read_text()
        # A child inherits the signals that Ray blocks in its threads.
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        agent = self._agent = subprocess.Popen(
            command,
            env={name: value for name, value in os.environ.items() if unset.get(name) != value},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            # Ray kills its worker's process group, and the agent has to outlast that to clean up.
            start_new_session=True,
        )
        # Ray marks its workers as the first for the kernel to kill, and that should be the ranks.
        with contextlib.suppress(OSError):
            Path(f"/proc/{agent.pid}/oom_score_adj").write_text("0")
        while agent.poll() is None and not (folder / "port").exists():
            time.sleep(0.01)
        with contextlib.suppress(FileNotFoundError):
            port, gpus = int((folder / "port").read_text()), context.get_accelerator_ids().get("GPU", [])
            self._facts = {"address": address, "port": port, "gpus": gpus, "key": key}
            self._facts["node"] = node = context.get_node_id()
            threading.Thread(target=self._watch_for_drain, args=(agent, node), daemon=True).start()
            self._started.set()
        self._ending["code"] = agent.wait()

    def _watch_for_drain(self, agent: subprocess.Popen[bytes], node: str) -> None:
        while not self._ended.wait(_DRAIN_POLL_S):
            if node in draining_nodes():
                self._ending["drained"] = True
                return agent.send_signal(signal.SIGTERM)

    def _leave_when_done(self) -> None:
        if self._called.wait(UNCLAIMED_S):
            self._ended.wait()
            # Time for the answers to `ending` to leave.
            time.sleep(1.0)
        ray.util.remove_placement_group(self._group)


def draining_nodes() -> set[str]:
    """Ray has no public way to ask. Without this one, a drained node is lost with no notice."""
    try:
        return set(ray._private.state.state.get_draining_nodes())
    except Exception:
        return set()
