"""What may have started this process."""
