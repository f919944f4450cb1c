"""Where the API server is and who we are: from a kubeconfig, else from this pod's service account."""

from __future__ import annotations

import os
import ssl
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from relit.faults.errors import LaunchError
from relit.faults.kubetorch import KubernetesCredentialsError

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


@dataclass(frozen=True)
class Credentials:
    server: str
    context: str | None
    namespace: str
    tls: ssl.SSLContext
    tls_server_name: str | None
    proxy: str | None
    headers: dict[str, str] = field(repr=False)


def require_libraries() -> None:
    try:
        import kubernetes.config  # noqa: F401
        import websockets.asyncio.client  # noqa: F401
    except ImportError as error:
        raise LaunchError(
            f"The kubernetes back end needs more packages ({error}): pip install 'relit[kubernetes]'"
        ) from None


def load(kubeconfig: str | None, context: str | None) -> Credentials:
    require_libraries()
    from kubernetes import client, config

    wanted = kubeconfig or os.environ.get("KUBECONFIG")
    listed = (wanted or "~/.kube/config").split(os.pathsep)
    files = [path for each in listed if os.path.isfile(path := os.path.expanduser(each))]
    in_pod = not (files or wanted) and "KUBERNETES_SERVICE_HOST" in os.environ
    if not files and not in_pod:
        raise KubernetesCredentialsError(
            f"There is no kubeconfig at {' or '.join(listed)}. "
            "Name one with KUBECONFIG or kubeconfig_path=, or choose another back end."
        )
    found = client.Configuration()
    try:
        if in_pod:
            config.load_incluster_config(found)
            return _gather(found, None, _OWN_NAMESPACE.read_text().strip())
        context, namespace = _choose_context(files, context)
        # The library writes private keys to files, which must not outlast this moment.
        with tempfile.TemporaryDirectory(prefix="relit-key-") as folder:
            config.load_kube_config(os.pathsep.join(files), context, found, temp_file_path=folder)
            return _gather(found, context, namespace)
    except Exception as error:  # A malformed file can raise anything.
        source = "This pod's service account" if in_pod else f"The kubeconfig {os.pathsep.join(files)}"
        raise KubernetesCredentialsError(f"{source} cannot be used: {error}") from None


def _choose_context(files: list[str], wanted: str | None) -> tuple[str, str]:
    """The context and its namespace. As in kubectl the first file wins; in the library the last would."""
    import yaml

    documents = [yaml.safe_load(Path(file).read_bytes()) for file in files]
    if not all(isinstance(document, dict) for document in documents):
        raise ValueError("it is empty, or is not a kubeconfig.")
    contexts = {
        each["name"]: each["context"]
        for document in reversed(documents)
        for each in document.get("contexts") or ()
    }
    name = wanted or next(filter(None, (document.get("current-context") for document in documents)), None)
    if name is None or name not in contexts:
        lacks = f"context {name!r}" if name else "current context"
        raise ValueError(f"it has no {lacks}. Its contexts are: {', '.join(contexts) or 'none'}.")
    return name, contexts[name].get("namespace") or "default"


def _gather(found: Any, context: str | None, namespace: str) -> Credentials:
    from requests.utils import get_environ_proxies, select_proxy

    tls = ssl.create_default_context(cafile=found.ssl_ca_cert)
    # Python 3.13 would refuse the certificates of many clusters that kubectl accepts.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if not found.verify_ssl:
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    if found.cert_file:
        tls.load_cert_chain(found.cert_file, found.key_file)
    token = found.api_key.get("BearerToken") or found.api_key.get("authorization")
    # The library takes a proxy from the environment too, and does not apply NO_PROXY to it.
    own_proxy = found.proxy if found.proxy != type(found)().proxy else None
    return Credentials(
        server=found.host,
        context=context,
        namespace=namespace,
        tls=tls,
        tls_server_name=found.tls_server_name,
        proxy=own_proxy or select_proxy(found.host, get_environ_proxies(found.host)),
        headers={"Authorization": token.strip()} if token else {},
    )
