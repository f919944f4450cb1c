"""Workers on this machine, under agents that are children of the client."""

from __future__ import annotations

import contextlib
import itertools
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import ClassVar

from relit.agent.config import AgentConfig
from relit.backends.base import Progress
from relit.backends.local_gpus import GpuClaims
from relit.faults.errors import LaunchError
from relit.faults.fault import Fault, Kind
from relit.spec.notices import notice_once
from relit.spec.quantities import parse_count
from relit.spec.spec import Spec
from relit.system import processes
from relit.wire.plan import Host

#: The path of a Unix socket may have about a hundred bytes.
_LONGEST_TEMPORARY_FOLDER = 60


@dataclass(frozen=True)
class Local:
    """The `local` back end."""

    name: ClassVar[str] = "local"
    #: How many agents to spread the workers over. More than one is for trying out the loss of a host.
    hosts: int = 1

    def __post_init__(self) -> None:
        parse_count("hosts", self.hosts)

    def open(self, gang: str, spec: Spec) -> LocalAllocation:
        if spec.resources.memory_limit_bytes and (spec.resources.gpus or sys.platform != "linux"):
            why = "CUDA maps far more than it uses" if spec.resources.gpus else "it needs Linux"
            raise LaunchError(
                f"memory_limit cannot be enforced on this machine: {why}. Leave it out"
                f"{', or cap the device with gpu_memory=' if spec.resources.gpus else ''}."
            )
        if spec.image_id:
            notice_once(
                f"image_id={spec.image_id!r} is not used here: local workers run this program's Python."
            )
        if unused := sorted(spec.cluster):
            notice_once(f"The local back end does not use {', '.join(unused)}.")
        return LocalAllocation(gang, self.hosts)


class _AgentProcess:
    def __init__(self, host_id: str, locks: Collection[int]) -> None:
        self.id = host_id
        short = len(tempfile.gettempdir()) <= _LONGEST_TEMPORARY_FOLDER
        self.folder = tempfile.mkdtemp(prefix="relit-", dir=None if short else "/tmp")
        self.socket_path = os.path.join(self.folder, "agent.sock")
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 - closed in `end`
        self._mark = secrets.token_hex(16)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self.socket_path)
            listener.listen(128)
            config = AgentConfig(
                host_id,
                self.folder,
                listen_descriptor=listener.fileno(),
                owner_pid=os.getpid(),
                client_window_s=None,
                lead_window_s=None,
                # A busy machine is not a lost one, and a dead agent closes its sockets.
                silence_s=30.0,
            )
            self.process = subprocess.Popen(
                config.command(sys.executable),
                env={**os.environ, processes.AGENT_MARK: self._mark},
                pass_fds=(listener.fileno(), *locks),
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=self.log,
                # Ctrl-C in the terminal is for the client, which cancels the call.
                start_new_session=True,
            )

    def end(self, patience_s: float) -> None:
        self.process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(patience_s)
        if self.process.returncode != 0:
            self.process.kill()
            self.process.wait()
            processes.kill_marked(self._mark)
        shutil.rmtree(self.folder, ignore_errors=True)
        self.log.close()

    def last_words(self) -> str:
        size = os.fstat(self.log.fileno()).st_size
        return os.pread(self.log.fileno(), 4000, max(0, size - 4000)).decode(errors="replace").strip()


class LocalAllocation:
    shares_files = True
    key: str | None = None
    poll_interval_s = 0.05

    def __init__(self, gang: str, most_hosts: int) -> None:
        self._gang = gang
        self._most_hosts = most_hosts
        self._numbers = itertools.count()
        self._claims = [GpuClaims() for _ in range(most_hosts)]
        #: By position.
        self.agents: dict[int, _AgentProcess] = {}
        self._hosts: dict[int, Host] = {}

    def environment(self) -> Mapping[str, str]:
        return dict(os.environ)

    def request(self, spec: Spec, avoid: Collection[str] = ()) -> None:
        workers = spec.layout.workers
        count = min(workers, self._most_hosts)
        for position in [position for position in self.agents if position >= count]:
            self.discard(self._hosts[position])
            self._claims[position].release()
        for position in range(count):
            numbers = range(position * workers // count, (position + 1) * workers // count)
            claims = self._claims[position]
            gpus = claims.claim(spec, len(numbers)) if spec.resources.gpus else []
            if position not in self.agents:
                self.agents[position] = _AgentProcess(f"agent-{next(self._numbers)}", claims.locks.values())
            agent = self.agents[position]
            names = [f"{self._gang}-{number}" for number in numbers]
            self._hosts[position] = Host(
                agent.id, socket.gethostname(), "127.0.0.1", agent.socket_path, names, gpus
            )

    def poll(self) -> Progress:
        return Progress([self._hosts[position] for position in sorted(self._hosts)])

    def connect(self, host: Host) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(str(host.endpoint))
        except OSError:
            connection.close()
            raise
        return connection

    def explain(self, host: Host, wait_s: float = 0.0) -> Fault | None:
        agent = next((agent for agent in self.agents.values() if agent.id == host.id), None)
        if agent is None:
            return Fault(Kind.CRASH, message="The worker's agent has gone.")
        try:
            code = agent.process.wait(min(wait_s, 0.2))
        except subprocess.TimeoutExpired:
            return None
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        return Fault(Kind.CRASH, message=f"The worker's agent {how}. {agent.last_words()}".strip())

    def discard(self, host: Host) -> None:
        for position, agent in list(self.agents.items()):
            if agent.id == host.id:
                del self.agents[position], self._hosts[position]
                agent.end(patience_s=1.0)

    def release(self) -> None:
        self._hosts.clear()
        while self.agents:
            self.agents.popitem()[1].end(patience_s=10.0)
        for claims in self._claims:
            claims.release()
