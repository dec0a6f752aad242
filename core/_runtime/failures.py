"""When a rank ends with an exception: tell the others, or find out whose failure it is an effect of."""

from __future__ import annotations

import attrs

from core._errors import RankError
from core._launch.reports import Report, ending
from core._strategy import Strategy


def trace_failure(strategy: Strategy, error: BaseException | None) -> RankError | None:
    """The first cause, if `error` is only a lost connection."""
    rank = strategy.environment.global_rank
    if isinstance(error, SystemExit) and error.code:
        code = error.code if isinstance(error.code, int) else 1
        strategy.share_failure(RankError(ending(rank, code), rank, code), is_effect=False)
    elif isinstance(error, Exception):
        report = Report.of(error, rank, tracebacks=True)
        cause = strategy.share_failure(attrs.evolve(report, is_effect=False).as_error(), report.is_effect)
        return cause if report.is_effect else None
    return None
