"""`core profile`: time each rank's steps by phase, and say what holds them up."""
