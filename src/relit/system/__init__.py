"""This machine: its processes, GPUs, memory and interpreter, and the folders that relit keeps on it."""
