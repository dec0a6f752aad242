"""The built-in accelerators."""
