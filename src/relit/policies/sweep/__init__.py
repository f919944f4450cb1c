"""Many trials of one function, side by side on warm gangs."""

from relit.policies.sweep.run import sweep
from relit.policies.sweep.trial import Trial

__all__ = ["Trial", "sweep"]
