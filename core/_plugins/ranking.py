"""Ask one discovery hook of every plugin, and rank the answers."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from attrs import define, field, frozen

from core._contracts.errors import CoreError, UsageError, describe, suggest
from core._contracts.values import Decline, Offer
from core._plugins.discovery import Faulty, Plugin


@frozen(eq=False)
class Candidate:
    """One answer, and who gave it."""

    plugin: Plugin
    answer: Offer | Decline

    @property
    def name(self) -> str:
        return self.answer.name

    @property
    def priority(self) -> int | None:
        return self.answer.priority if isinstance(self.answer, Offer) else None


@define
class Ranking:
    """All answers about one kind of thing, such as `accelerator` or `strategy`, best first.

    Attributes:
        chosen: The answers that the run uses. That is the `winner`, but for axes, of which there may be several.
    """

    kind: str
    asked: str | None
    candidates: list[Candidate]
    winner: Candidate | None = None
    chosen: list[Candidate] = field(factory=list)

    def choose(self, plugins: Sequence[Plugin]) -> Candidate:
        self.winner = self._best(plugins) if self.asked is None else self.named(self.asked, plugins)
        self.chosen = [self.winner]
        self.candidates.sort(key=lambda candidate: candidate is not self.winner)
        return self.winner

    def decline(self, candidates: Collection[Candidate], reason: str) -> None:
        """Turn these answers into refusals."""
        self.winner, self.chosen = None, []
        self.candidates = _in_order(
            [
                Candidate(each.plugin, Decline(each.name, reason)) if each in candidates else each
                for each in self.candidates
            ]
        )

    def why_not(self, loser: Candidate) -> str:
        """Why an offer lost."""
        if loser is self.winner or loser.priority is None or self.winner is None:
            return ""
        if self.asked not in (None, loser.name):
            return f"{self.asked} was asked for"
        if loser.priority < 0:
            return "chosen only by name"
        tied = loser.priority == self.winner.priority
        return f"ties with {self.winner.name}, which sorts first" if tied else f"{self.winner.name} ranks higher"

    def _best(self, plugins: Sequence[Plugin]) -> Candidate:
        if self.candidates and (priority := self.candidates[0].priority) is not None and priority >= 0:
            return self.candidates[0]
        reasons = [
            f"{each.name}: {each.answer.reason if each.priority is None else 'chosen only by name'}"
            for each in self.candidates
        ]
        reasons += [_absence(plugin) for plugin in plugins if plugin.status != "loaded"]
        reasons = reasons or ["No plugin offers one. Install core with pip, which registers its built-in plugins."]
        raise CoreError("\n  ".join([f"No {self.kind} can be used here.", *reasons]))

    def named(self, name: str, plugins: Sequence[Plugin]) -> Candidate:
        named = [candidate for candidate in self.candidates if candidate.name == name]
        if named and named[0].priority is not None:
            if len(named) > 1 and named[1].priority == named[0].priority:
                raise CoreError(
                    f"{self.kind}={name!r} is offered with equal priority by plugin {named[0].plugin} and plugin "
                    f"{named[1].plugin}. Uninstall one, or block it with CORE_DISABLE_PLUGINS."
                )
            return named[0]
        reasons = [_absence(p) for p in plugins if p.status != "loaded" and (p.name == name or name in p.offered)]
        if reasons := reasons or [candidate.answer.reason for candidate in named]:
            usable = ", ".join(dict.fromkeys(each.name for each in self.candidates if each.priority is not None))
            why = "; ".join(reason.rstrip(".") for reason in reasons)
            why = why if why.startswith(asked := f"{self.kind}={name!r} ") else f"{asked}cannot be used: {why}"
            raise CoreError(f"{why}{'.' * (not why.endswith('?'))}" + (f" Usable here: {usable}." if usable else ""))
        broken = "".join(f" Note that {_absence(plugin)}" for plugin in plugins if plugin.status == "broken")
        known = [candidate.name for candidate in self.candidates]
        offered = [candidate.name for candidate in self.candidates if candidate.priority is not None]
        raise UsageError(f"There is no {self.kind} named {name!r}. {suggest(name, known, offered)}{broken}")


def _absence(plugin: Plugin) -> str:
    if plugin.status == "disabled":
        return f"plugin {plugin} is blocked; take it out of CORE_DISABLE_PLUGINS"
    return f"plugin {plugin} is broken: {plugin.error}"


def rank(kind: str, asked: str | None, hook: str, values: Mapping[str, Any], plugins: Sequence[Plugin]) -> Ranking:
    """Collect the answers. A plugin that fails to give a valid one is set aside."""
    candidates = []
    for plugin in plugins:
        if plugin.status != "loaded":
            continue
        try:
            answers = [
                answer for each in plugin.implementations if each.hook == hook for answer in _answers(each(values))
            ]
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            plugin.set_aside(f"{hook} {error if isinstance(error, Faulty) else f'raised {describe(error)}'}")
        else:
            plugin.offered.update(answer.name for answer in answers)
            candidates += [Candidate(plugin, answer) for answer in answers]
    return Ranking(kind, asked, _in_order(candidates))


def _in_order(candidates: list[Candidate]) -> list[Candidate]:
    return sorted(candidates, key=lambda each: (each.priority is None, -(each.priority or 0), each.name))


def _answers(result: object) -> Sequence[Offer | Decline]:
    answers: Sequence[Any] = [] if result is None else result if isinstance(result, list | tuple) else [result]
    for answer in answers:
        if not isinstance(answer, Offer | Decline):
            raise Faulty(f"answered with {type(answer).__name__}, not an Offer, a Decline, a list of them, or None.")
    return answers
