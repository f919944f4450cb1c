"""What a detached client needs in its pod. It acts as a service account, and never gets the user's login."""

from __future__ import annotations

from relit.backends.keepers import Hosting
from relit.backends.kubernetes.backend import Kubernetes
from relit.backends.kubernetes.client import Client
from relit.backends.kubernetes.objects import check_rights
from relit.faults.errors import LaunchError


def hosting(backend: Kubernetes) -> Hosting:
    return Hosting(
        packages=("urllib3", "websockets"),
        options={"kubeconfig_path": None, "context": None},
        check=f"{__name__}:check",
    )


def client_options(backend: Kubernetes) -> dict[str, object]:
    """What to change in the workers' options for the client's pod. Without a name it would get no token."""
    return {"service_account_name": backend.service_account_name or "default"}


def check() -> None:
    try:
        check_rights(Client(None, None, None))
    except (LaunchError, OSError) as error:
        raise LaunchError(
            f"The client's pod could not start workers. {error}\nIts service account needs that Role. Name "
            "one that has it with --client-set service_account_name=NAME."
        ) from None
