"""Helpers for the inside of a PyTorch training loop. They need no relit launcher."""

from relit.torch.guard import Outcome, SampleDoesNotFit, Samples, StepGuard, UnsplittableBatch

__all__ = ["Outcome", "SampleDoesNotFit", "Samples", "StepGuard", "UnsplittableBatch"]
