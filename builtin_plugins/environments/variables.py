"""Read a launcher's variables, with errors that name the variable and its value."""

from __future__ import annotations

from collections.abc import Mapping

import core


class Variables:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ

    def text(self, name: str) -> str | None:
        return self._environ.get(name, "").strip() or None

    def first(self, *names: str) -> str | None:
        """Return the first of these names that is set."""
        return next((name for name in names if self.text(name)), None)

    def require(self, *names: str, because: str) -> None:
        if missing := [name for name in names if not self.text(name)]:
            raise core.CoreError(
                f"{because}={self.text(because)} is set, but not {' or '.join(missing)}. Set all of "
                f"{', '.join(names)} on every rank, or unset {because} to run alone."
            )

    def number(self, name: str, least: int = 0, most: int = 2**31) -> int:
        text = self.text(name) or ""
        if not (text.isascii() and text.isdigit() and len(text) < 12 and least <= int(text) <= most):
            limits = f"from {least} to {most}" if most < 2**31 else f"of {least} or more"
            raise core.CoreError(f"{name}={text!r} is not valid. It has to be a whole number {limits}.")
        return int(text)

    def rank(self, name: str, size_name: str) -> tuple[int, int]:
        """Read a rank, and the size that it has to stay below."""
        rank, size = self.number(name), self.number(size_name, least=1)
        if rank >= size:
            raise core.CoreError(
                f"{name}={rank} is not below {size_name}={size}. Ranks count from 0: give each process one of "
                f"0 to {size - 1}, or raise {size_name}."
            )
        return rank, size

    def at_most(self, name: str, limit_name: str) -> None:
        if self.number(name) > self.number(limit_name):
            raise core.CoreError(
                f"{name}={self.text(name)} cannot be above {limit_name}={self.text(limit_name)}. Correct one of them."
            )

    def port(self) -> int | None:
        return self.number("MASTER_PORT", 1, 65535) if self.text("MASTER_PORT") else None

    def address(self, name: str = "MASTER_ADDR") -> str | None:
        if (text := self.text(name) or "").count(":") == 1 or "]:" in text:
            raise core.CoreError(
                f"{name}={text!r} is not valid. Give the host alone, and its port in {name.replace('ADDR', 'PORT')}."
            )
        return text.strip("[]") or None
