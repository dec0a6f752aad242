"""`core run` and `core.launch`: what runs in a rank, and how its failure comes back."""
