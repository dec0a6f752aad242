"""Start the ranks of one machine, on torchelastic."""
