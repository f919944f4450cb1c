"""Kubetorch's exception classes, as part of relit's hierarchy."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from relit.faults.errors import LaunchError, RemoteError, WorkerLost
from relit.faults.fault import Kind


class WorkerMembershipChanged(WorkerLost):
    """A worker, or one of its ranks, was lost during the call."""

    added_ips: frozenset[str] = frozenset()
    removed_ips: frozenset[str] = frozenset()
    previous_ips: frozenset[str] = frozenset()
    current_ips: frozenset[str] = frozenset()

    @property
    def is_critical(self) -> bool:
        return bool(self.removed_ips)

    def set_members(self, previous: Iterable[str], removed: Iterable[str]) -> None:
        self.previous_ips, self.removed_ips = frozenset(previous), frozenset(removed)
        self.current_ips = self.previous_ips - self.removed_ips


class PodTerminatedError(RemoteError):
    """A worker was told to stop, or was killed for memory, during the call."""

    status_code = 503
    events: Sequence[dict[str, Any]] = ()

    @property
    def evicted(self) -> bool:
        return self.fault.kind == Kind.PREEMPTED

    @property
    def oom_killed(self) -> bool:
        return self.fault.kind == Kind.HOST_OOM

    @property
    def reason(self) -> str:
        return "OOMKilled" if self.oom_killed else "Evicted" if self.evicted else "SIGTERM"


class ServiceTimeoutError(LaunchError):
    """The workers were not ready within `launch_timeout`."""


class ImagePullError(LaunchError):
    """The container image could not be pulled."""


class ResourceNotAvailableError(LaunchError):
    """The CPUs, memory or GPUs that were asked for are not to be had."""


class ServiceHealthError(LaunchError):
    """The workers started, and do not answer."""


class StartupError(LaunchError):
    """A worker could not set itself up."""


class PodContainerError(LaunchError):
    """A worker's container ended while it was starting."""


class KubernetesCredentialsError(LaunchError):
    """There is no usable kubeconfig, or the cluster refused it."""


class VersionMismatchError(LaunchError):
    """The gang was started by a relit that this one cannot talk to."""


class KnativeServiceConflictError(LaunchError):
    """Kept for programs that catch it. relit does not use Knative."""


class ControllerRequestError(LaunchError):
    """A request to the cluster failed."""

    def __init__(self, message: str = "", method: str = "", url: str = "", status_code: int = 0) -> None:
        super().__init__(message)
        self.method, self.url, self.status_code = method, url, status_code


class DataStoreError(Exception):
    """The file store lacks a key, or could not be used."""

    @property
    def message(self) -> str:
        return str(self)


class RsyncError(Exception):
    """Kept for programs that catch it. relit does not use rsync."""

    def __init__(self, cmd: str = "", returncode: int = 0, stdout: str = "", stderr: str = "") -> None:
        super().__init__(cmd, returncode, stdout, stderr)
        self.cmd, self.returncode, self.stdout, self.stderr = cmd, returncode, stdout, stderr


class SecretNotFound(LookupError, ValueError):
    """A secret's source is missing."""


class NotebookError(Exception):
    """Kept for programs that catch it. Notebook cells need no special care in relit."""
