"""The page about a run, made from its event logs."""
