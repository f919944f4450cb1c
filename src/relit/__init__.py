"""Distributed training that survives faults."""
