"""A namespace of a real cluster as a place to run the contract suite, under the documented Role."""

import atexit
import tempfile

import relit
from tests.kubernetes import cluster


class Site:
    name = "kubernetes"
    detach_flags = ("--client-set", "service_account_name=user")

    def __init__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="relit-site-")
        self._namespace = cluster.Namespace(self._folder.name)
        atexit.register(self._namespace.close)
        configuration = self._namespace.configure(self._folder.name)
        self.environment = {"RELIT_BACKEND": "kubernetes", "RELIT_CONFIG": str(configuration)}

    def compute(self, **keywords):
        return relit.Compute(**{"cpus": 0.25, "backend": self._namespace.backend(), **keywords})

    def lose(self, remote, worker):
        self.agent_of(remote, worker).kill()

    def agent_of(self, remote, worker):
        cluster.require_testbed()
        return cluster.first_process(self._namespace.pod(self._pod_of(remote, worker)))

    def preempt(self, remote, worker):
        self._namespace.evict(self._pod_of(remote, worker))

    def leftovers(self):
        return self._namespace.leftovers()

    def _pod_of(self, remote, worker):
        return remote._binding.gang.plan.worker(worker)[1]
