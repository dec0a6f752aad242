"""The precisions that torch itself has."""
