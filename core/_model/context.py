"""What the parts of one runtime share."""

from __future__ import annotations

from attrs import frozen

from core._contracts.precision import Precision
from core._distributed.layout import Groups
from core._distributed.randomness import Randomness
from core._exact.exact import Exact
from core._model.marker import StepMarker
from core._model.models import Models
from core._utils.events import Events


@frozen(kw_only=True)
class Context:
    """Made once, when the ranks have found each other. `exact` is `None` unless that setting is on."""

    groups: Groups
    precision: Precision
    events: Events
    models: Models
    randomness: Randomness
    marker: StepMarker
    exact: Exact | None

    @classmethod
    def start(cls, groups: Groups, precision: Precision) -> Context:
        """Seed the generators and make the shared parts. It is a collective."""
        strategy, events, models = groups.world.strategy, Events(), Models(groups.model)
        randomness = Randomness(strategy.config.seed, groups)
        return cls(
            groups=groups,
            precision=precision,
            events=events,
            models=models,
            randomness=randomness,
            marker=StepMarker(strategy),
            exact=Exact(groups, models.shards, models.modules, events, randomness) if strategy.config.exact else None,
        )
