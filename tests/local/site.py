"""This machine as a place to run the contract suite. Each other back end has a `Site` like it."""

import os
import secrets
import signal

import relit
from tests import support

_MARK = "RELIT_TEST_SITE"


class Site:
    name = "local"

    def __init__(self):
        self._mark = os.environ[_MARK] = secrets.token_hex(8)
        #: With these variables, a separate program that names no back end runs here.
        self.environment = {}

    def compute(self, **keywords):
        """A Compute that fits here with up to 4 workers. Workers 0 and 1 of two are on different hosts."""
        return relit.Compute(**{"cpus": 0.25, "backend": relit.Local(hosts=2), **keywords})

    def lose(self, remote, worker):
        """End a worker's host without warning."""
        os.kill(self._agent_of(remote, worker).pid, signal.SIGKILL)

    def preempt(self, remote, worker):
        """Take a worker's host back as the scheduler would, with notice."""
        os.kill(self._agent_of(remote, worker).pid, signal.SIGTERM)

    def leftovers(self):
        """All that this site's gangs still hold: processes, pods or jobs."""
        return support.marked(_MARK, self._mark)

    def _agent_of(self, remote, worker):
        gang = remote._binding.gang
        host = gang.plan.worker(worker)[0]
        return next(agent for agent in gang.allocation.agents.values() if agent.id == host.id)
