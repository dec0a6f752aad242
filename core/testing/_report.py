"""What the suite found."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from attrs import field, frozen

Event = Mapping[str, Any]
_LAUNCH = "Accelerator.launch_variables and Strategy.launch"


@frozen(kw_only=True)
class Result:
    """One check at one precision, over all ranks.

    Attributes:
        name: The check's name, such as `all_gather`.
        precision: The precision that it ran at.
        passed: It passed on every rank.
        problem: What was expected and what came, or `None`.
        look_at: The methods or hooks that decide this check.
        seconds: How long the slowest rank took.
    """

    name: str
    precision: str
    passed: bool
    problem: str | None
    look_at: str
    seconds: float

    def __str__(self) -> str:
        if self.passed:
            return f"{self.name} at precision {self.precision} passed."
        return f"{self.name} at precision {self.precision} failed.\n{self.problem}\nLook at {self.look_at}."


@frozen(kw_only=True)
class Report:
    """The results of one run of the suite. A hang or a crash ends the run, and is its last result.

    Attributes:
        accelerator: The name of the accelerator that was checked.
        strategy: The strategy's name.
        environment: The environment's name.
        world_size: The number of ranks.
        checks: The results, in order.
        latency: The median seconds of an `all_reduce` of one number, or `None` on one rank.
        bandwidth: The bytes of a large tensor that `all_reduce` gets through in a second, or `None` on one rank.
        observed: The versions, the device, and how its back end behaved, as rank 0 saw it.
    """

    accelerator: str
    strategy: str
    environment: str
    world_size: int
    checks: tuple[Result, ...]
    latency: float | None = None
    bandwidth: float | None = None
    observed: Mapping[str, Any] = field(factory=dict, hash=False)

    @property
    def passed(self) -> bool:
        """Every check passed."""
        return all(result.passed for result in self.checks)


def merge(planned: Mapping[str, Any], events: Sequence[Event], ending: str | None = None) -> Report:
    """Join the ranks' journals. `ending` says why the ranks stopped early, if they did."""
    facts, by_check = dict(planned), dict[tuple[str, str], dict[int, Event]]()
    for event in events:
        if "facts" in event:
            facts |= event["facts"]
        elif "observed" in event:
            facts["observed"] = {**facts.get("observed", {}), **event["observed"]}
        else:  # a result takes the place of the note that its check has begun
            by_check.setdefault((event["name"], event["precision"]), {})[event["rank"]] = event
    results = [_result(list(ranks.values()), ending) for ranks in by_check.values()]
    if ending and not any(event.get("hung") or event["seconds"] is None for event in _last(by_check)):
        event = {"name": "launch", "precision": "any", "look_at": _LAUNCH, "seconds": None, "problem": None}
        results.append(_result([event], ending))
    return Report(**facts, checks=tuple(results))


def finished(events: Sequence[Event], ranks: int) -> list[Result]:
    """Return the results of the checks that this many ranks have ended."""
    ended: dict[tuple[str, str], list[Event]] = {}
    for event in events:
        if event.get("seconds") is not None:
            ended.setdefault((event["name"], event["precision"]), []).append(event)
    return [_result(each, None) for each in ended.values() if len(each) >= ranks]


def _last(by_check: Mapping[Any, Mapping[int, Event]]) -> list[Event]:
    return [event for ranks in by_check.values() for event in ranks.values()]


def _result(events: list[Event], ending: str | None) -> Result:
    ranks_of: dict[str, list[int]] = {}
    for event in events:
        if event["problem"]:
            ranks_of.setdefault(event["problem"], []).append(event["rank"])
    problems = [f"Rank {', '.join(map(str, sorted(ranks)[:8]))}: {problem}" for problem, ranks in ranks_of.items()][:3]
    if any(event["seconds"] is None for event in events) and not any(event.get("hung") for event in events):
        problems.append(f"Expected it to finish, but the job ended. {ending or ''}".strip())
    return Result(
        name=events[0]["name"],
        precision=events[0]["precision"],
        passed=not problems,
        problem="\n".join(problems) or None,
        look_at=next((event for event in events if event["problem"]), events[0])["look_at"],
        seconds=round(max(event["seconds"] or 0 for event in events), 3),
    )
