"""Whether `core plan` is running the script. Large tensors then hold no real numbers, so checking those is futile."""


def is_dry_run() -> bool:
    """Ask the process group, and not `CORE_DRY_RUN`, which a user may have left set for a real run."""
    import torch.distributed as dist

    return dist.is_initialized() and dist.get_backend() == "dry"
