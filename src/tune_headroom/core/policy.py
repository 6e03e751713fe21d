"""The numbers that steer decisions. They are shares and counts, so they hold at any time scale."""

from dataclasses import dataclass, field

from tune_headroom.core.readings import Kind


@dataclass(frozen=True, slots=True)
class PoolPolicy:
    risk: float
    """The accepted chance that a trial outgrows its reservation."""
    worst_risk: float
    """The same for its reservation and its doubt together."""
    margin: float
    """Added to a peak that has been measured."""
    cold_share: float
    """The share of the room reserved for a trial of which nothing is known."""
    guarded: bool
    """The guard can hold growth here, so memory may be lent and guesses may be bolder."""
    neighbour_share: float
    """A program that was there before the sweep and holds less than this share is background."""


@dataclass(frozen=True, slots=True)
class Policy:
    pools: dict[Kind, PoolPolicy] = field(
        default_factory=lambda: {
            "host": PoolPolicy(
                risk=0.35,
                worst_risk=0.05,
                margin=0.01,
                cold_share=0.15,
                guarded=True,
                neighbour_share=0.25,
            ),
            "gpu": PoolPolicy(
                risk=0.02,
                worst_risk=0.02,
                margin=0.04,
                cold_share=1.0,
                guarded=False,
                neighbour_share=0.05,
            ),
        }
    )
    unseen_growth: float = 2.0
    """How much a trial may yet grow while no trial has been seen to its end."""
    plateau_factor: float = 10.0
    """How much a trial may yet grow that has levelled off before its first report."""
    overrun_factor: float = 1.5
    """How much further a trial is expected to go that has outgrown its estimate."""
    warm_share: float = 0.06
    """The share of the room that actors may hold while they wait for no set time."""
    cold_warm_share: float = 0.12
    cold_worst_share: float = 0.35
    trust: float = 0.5
    pace: float = 1.15
    lead: float = 1.3
    starts_per_core: float = 2.0
    large_share: float = 0.3
    small_overtakes: int = 4
    read_ahead: int = 256
    suggestions_ahead: int = 2
    overtakes: int = 64
    """How many trials may pass the next in line before it gets strict precedence."""
    failures_before_alone: int = 3
