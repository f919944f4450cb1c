"""The supervisor of one host's workers."""
