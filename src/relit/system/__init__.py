"""Facts about this machine: its processes, GPUs and memory."""
