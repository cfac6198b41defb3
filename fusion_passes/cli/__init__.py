"""The `fusion-passes` command. Each subcommand is a module with `run(options)`."""
