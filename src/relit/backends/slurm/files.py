"""The folder of one job, through which the client, the starter and the keepers talk.

On NFS a missing file can stay missing for a minute after another host has made it. Listing the folder
ends that, so every reader lists first.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from dataclasses import dataclass
from pathlib import Path

from relit.backends.slurm import parsing

_LOG_TAIL = 3000


@dataclass(frozen=True)
class Launch:
    """What the client tells the starter and the keepers."""

    #: The command that runs a keeper, and the flags that srun needs for it.
    keeper: list[str]
    srun_flags: list[str]
    uses_gpus: bool
    #: In the user's allocation: the nodes to use, each with its memory in MiB, or 0 for all. Else None.
    nodes: dict[str, int] | None
    key_file: str
    #: How long before the time limit the agents are to be told.
    warning_s: float
    #: As in AgentConfig.
    client_window_s: float | None
    lead_window_s: float | None
    memory_advice: str


@dataclass(frozen=True)
class Report:
    """What a keeper says about its current agent."""

    #: How many agents it has had before.
    generation: int
    address: str
    #: All of the job's GPUs on the node, as CUDA_VISIBLE_DEVICES spells them there.
    gpus: list[str]
    port: int | None = None
    #: The kind of fault that Slurm has announced by a signal.
    notice: str | None = None
    #: Once the agent has ended: its exit code, or minus the signal.
    code: int | None = None
    killed_for_memory: bool = False


def write_whole(path: Path, text: str) -> None:
    """Readers see the old text or the new, and nobody else sees either."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(os.fsencode(text))
    os.replace(partial, path)


class JobFiles:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.script = self.folder / "job.sh"
        self.log = self.folder / "job.log"
        #: sbatch writes here itself, so that the id survives a client that is killed meanwhile.
        self.receipt = self.folder / "sbatch.out"

    def names(self) -> set[str] | None:
        """None once the folder has been removed, which tells everything in the job to end."""
        try:
            return set(os.listdir(self.folder))
        except FileNotFoundError:
            return None
        except OSError:
            return set()

    def _read(self, name: str) -> str:
        try:
            return (self.folder / name).read_text(errors="replace")
        except OSError:
            return ""

    def job_id(self) -> str | None:
        return parsing.job_id(self._read(self.receipt.name))

    def log_tail(self) -> str:
        with contextlib.suppress(OSError), open(self.log, "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _LOG_TAIL))
            return file.read().decode(errors="replace").strip()
        return ""

    def write_launch(self, launch: Launch) -> None:
        write_whole(self.folder / "launch.json", json.dumps(dataclasses.asdict(launch)))

    def launch(self) -> Launch:
        self.names()
        return Launch(**json.loads((self.folder / "launch.json").read_text()))

    def write_report(self, node: str, report: Report) -> None:
        write_whole(self.folder / f"{node}.report", json.dumps(dataclasses.asdict(report)))

    def reports(self) -> dict[str, Report]:
        texts = {name: self._read(name) for name in self.names() or () if name.endswith(".report")}
        return {
            name.removesuffix(".report"): Report(**json.loads(text)) for name, text in texts.items() if text
        }

    def write_warning_time(self, at: float) -> None:
        write_whole(self.folder / "warn-at", repr(at))

    def warning_time(self) -> float:
        return float(self._read("warn-at") or "inf")

    def mark(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self.folder / name).touch()


#: Marks. The first asks the whole job to end, and the second says that its script has.
STOP, ENDED = "stop", "ended"


def stop_mark(node: str) -> str:
    return f"{node}.stop"


def renew_mark(node: str, generation: int) -> str:
    """Asks a keeper to replace the agent of this generation."""
    return f"{node}.renew-{generation}"
