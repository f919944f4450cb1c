"""Helpers for the inside of a PyTorch training loop. They need no relit launcher."""

from relit.torch.guard import Outcome, SampleDoesNotFit, Samples, StepGuard, UnsplittableBatch
from relit.torch.sampler import ResumableSampler
from relit.torch.state import CheckpointError, StateMismatch, TrainState

__all__ = [
    "CheckpointError",
    "Outcome",
    "ResumableSampler",
    "SampleDoesNotFit",
    "Samples",
    "StateMismatch",
    "StepGuard",
    "TrainState",
    "UnsplittableBatch",
]
