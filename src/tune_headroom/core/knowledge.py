"""All that the sweep has learned about its trials."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tune_headroom.core.durations import Durations
from tune_headroom.core.policy import Policy
from tune_headroom.core.readings import Kind
from tune_headroom.core.sizes import Sizes
from tune_headroom.core.state import Ticket
from tune_headroom.estimate import Settings
from tune_headroom.estimate.growth import Curve


@dataclass(frozen=True, slots=True)
class Lesson:
    """What one attempt taught, in a form that a later sweep can learn from too."""

    sizes: dict[Kind, tuple[int, bool]] = field(default_factory=dict)
    """The trial's peak, and whether that is exact or a lower bound."""
    curves: dict[Kind, Curve | None] = field(default_factory=dict)
    duration: float | None = None
    length: int | None = None


class Knowledge:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.sizes: dict[Kind, Sizes] = {
            "host": Sizes("host", policy, policy.host),
            "gpu": Sizes("gpu", policy, policy.card),
        }
        self.durations = Durations()
        self.uses_cards_unasked = False
        """Trials use a card without asking Ray for one."""
        self.elsewhere: int | None = None
        """The most that a trial's bundles have taken on another node, once one has reported."""

    def card_count(self, ticket: Ticket) -> int:
        return ticket.demand.card_count or int(self.uses_cards_unasked)

    def add(self, trial: str, settings: Settings, hints: Mapping[Kind, int]) -> None:
        for kind, sizes in self.sizes.items():
            sizes.add(trial, settings, hints.get(kind))
        self.durations.add(trial, settings)

    def retire(self, trial: str) -> None:
        for sizes in self.sizes.values():
            sizes.retire(trial)
        self.durations.retire(trial)

    def prepare(self, tickets: Sequence[Ticket]) -> None:
        self.sizes["host"].prepare(tickets)
        self.sizes["gpu"].prepare([ticket for ticket in tickets if self.card_count(ticket)])
        self.durations.prepare(tickets)

    def learn(self, trial: str, lesson: Lesson) -> None:
        for kind, (value, exact) in lesson.sizes.items():
            self.sizes[kind].learn(trial, value, exact=exact)
        for kind, curve in lesson.curves.items():
            self.sizes[kind].growth.learn(curve)
        self.durations.learn(trial, lesson.duration, lesson.length)
