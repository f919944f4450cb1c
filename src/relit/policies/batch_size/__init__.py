"""Finding the largest batch size that fits, from a few measured calls."""
