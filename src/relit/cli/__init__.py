"""The `relit` command. A command imports the rest of relit only when it runs, so that --help is at once."""
