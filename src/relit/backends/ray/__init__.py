"""Workers on an existing Ray cluster.

    client ── a placement group for each worker ── keeper (an actor) ── agent

Ray only grants resources and starts the keepers. Calls, output and faults never pass through it.
"""

from relit.backends.ray.backend import Ray

__all__ = ["Ray"]
