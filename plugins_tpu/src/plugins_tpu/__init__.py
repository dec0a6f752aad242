"""TPUs for `core`, through TorchTPU."""
