"""One program for each system under test. Each takes the path of a journal and a number of ranks."""
