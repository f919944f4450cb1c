"""What starts agents."""
