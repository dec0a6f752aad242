"""`core verify`: the script under test and its reference on one process, in step with each other.

The run under test sends what it has at each step. The reference compares that with its own, and then takes it over. So
rounding does not add up over the steps, and each comparison is about one backward or one update.
"""
