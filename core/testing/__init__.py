"""The conformance suite behind `core check`, for a plugin's own tests. It needs no pytest."""

from core.testing._report import Report, Result
from core.testing._runner import assert_conforms, check

__all__ = ["Report", "Result", "assert_conforms", "check"]
