"""The one way in which `core plan`, `core verify` and `core profile` run the user's script and watch it."""
