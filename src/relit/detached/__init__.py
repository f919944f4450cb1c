"""Running a client itself on the back end, so that it outlives the terminal that started it."""
