"""The plugins that ship with `core`. They load through entry points and use its public names only."""
