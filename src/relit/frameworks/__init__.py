"""What tells ranks how to find each other, and frees them after a fault."""
