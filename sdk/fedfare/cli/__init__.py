"""The `fedfare` command: one module for each subcommand."""
