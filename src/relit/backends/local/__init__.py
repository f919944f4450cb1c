"""Workers on this machine."""

from relit.backends.local.backend import Local

__all__ = ["Local"]
