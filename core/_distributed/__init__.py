"""What the ranks do together: starting, exchanging tensors and objects, and ending."""
