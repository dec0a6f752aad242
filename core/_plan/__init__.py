"""`core plan`: run a script for a few steps as one rank of a layout, without its large computations or their memory.

The plugin `dry` pretends the other ranks. `skipping.py` leaves out the large operators, `ledger.py` follows the memory
that they would take, `trial.py` watches one layout, and `search.py` chooses the layouts to try.
"""
