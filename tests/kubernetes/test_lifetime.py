"""With no client present, a gang's objects still go."""

import contextlib

import pytest

import relit
from tests.kubernetes import work
from tests.kubernetes.cluster import until
from tests.support import start_program

pytestmark = pytest.mark.slow

PROGRAM = """
import socket, sys, time, relit

def wait(seconds=0):
    time.sleep(seconds)
    return socket.gethostname()

if __name__ == "__main__":
    how = sys.argv[1]
    keywords = {"named": {"inactivity_ttl": "8s"}, "pending": {"cpus": 9000}, "running": {}}[how]
    compute = relit.Compute(**keywords).distribute("spmd", workers=2)
    remote = relit.fn(wait, name="lasting" if how == "named" else None).to(compute)
    print("ready", flush=True)
    remote(0 if how == "named" else 600)
"""


def test_everything_goes_after_the_client_has(make_namespace, tmp_path):
    namespaces, clients = {how: make_namespace() for how in ("named", "pending", "running")}, {}
    with contextlib.ExitStack() as running:
        for how, namespace in namespaces.items():
            (project := tmp_path / how).mkdir()
            namespace.configure(project, reconnect_window="10s")
            program = start_program(project, PROGRAM, how, env={"RELIT_BACKEND": "kubernetes"})
            clients[how] = running.enter_context(program)
            running.callback(clients[how].kill)
        assert clients["named"].wait(100) == 0
        assert len(namespaces["named"].leftovers()) == 6
        assert "ready\n" in clients["running"].stdout
        for how in ("pending", "running"):
            assert len(namespaces[how].leftovers()) == 6
    for how, namespace in namespaces.items():
        until(lambda: not namespace.leftovers(), f"the {how} gang to go", 90)  # noqa: B023


def test_a_lasting_gang_is_found_only_with_its_secret_and_in_a_known_format(namespace):
    backend = namespace.backend()
    compute = relit.Compute(backend=backend).distribute("spmd", workers=2)
    with relit.fn(work.act, name="kept").to(compute) as act:
        name = act.service_name
        assert backend.lasting_gangs({}) == [name]
        assert backend.find("another", {}) is None
        found = backend.find(name, {})
        assert [host.workers[0] for host in found.poll().hosts] == compute.pod_names()
        found.leave()

        namespace.kubectl("annotate", "jobs", "--all", "--overwrite", "relit/format=99")
        with pytest.raises(relit.VersionMismatchError, match="format 99"):
            backend.find(name, {})
        namespace.kubectl("annotate", "jobs", "--all", "--overwrite", "relit/format=1")

        no_reading = '[{"op": "replace", "path": "/rules/3/verbs", "value": ["delete"]}]'
        namespace.kubectl("patch", "role", "relit", "--type=json", "-p", no_reading)
        with pytest.raises(relit.LaunchError, match='cannot get resource "secrets"'):
            until(lambda: backend.find(name, {}).leave(), "the Role to change")
    assert backend.lasting_gangs({}) == []
