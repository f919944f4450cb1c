"""Helpers for the inside of a PyTorch training loop. They need no relit launcher."""
