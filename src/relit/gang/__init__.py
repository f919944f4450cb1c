"""The client's side of a gang: launch, connect, replace lost workers, sync code, show logs."""
