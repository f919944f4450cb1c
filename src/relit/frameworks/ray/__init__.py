"""A Ray cluster on the workers, for Ray Train, Tune and the rest."""
