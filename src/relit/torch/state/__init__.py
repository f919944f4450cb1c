"""TrainState: commits, snapshots and checkpoints of a training loop's state."""

from relit.torch.state.errors import CheckpointError, StateMismatch
from relit.torch.state.train_state import TrainState

__all__ = ["CheckpointError", "StateMismatch", "TrainState"]
