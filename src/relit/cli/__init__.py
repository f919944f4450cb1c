"""The `relit` command. Its modules import only click until a command runs, so that --help is at once."""
