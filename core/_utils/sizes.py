"""Numbers of bytes, for a person."""

from __future__ import annotations

from tqdm import tqdm


def in_units(size: float) -> str:
    return f"{tqdm.format_sizeof(size, 'B')}" if size >= 1000 else f"{size:.0f}B"
