"""Start the ranks of one machine, on torchelastic."""

LAUNCH_OPTIONS = ("nodes", "rendezvous", "max_restarts", "log_dir")
