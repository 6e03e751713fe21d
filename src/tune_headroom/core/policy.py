"""The numbers that steer decisions. They are shares and counts, so they hold at any time scale."""

from dataclasses import dataclass, field

from tune_headroom.core.readings import Kind


@dataclass(frozen=True, slots=True)
class PoolPolicy:
    risk: float
    """The accepted chance that a trial outgrows its reservation."""
    wary_risk: float
    """The same where that would show late, and so cost much work."""
    worst_risk: float
    """The same for its reservation and its doubt together."""
    margin: float
    """Added to a peak that has been measured."""
    cold_share: float
    """The share of the room reserved for a trial of which nothing is known."""
    early_share: float
    """The share that a trial is feared to need while few have been measured."""
    guarded: bool
    """The guard can hold growth here, so memory may be lent and guesses may be bolder."""
    first_share: float = 0.32
    """Without a guard, the least that a trial keeps after a first sign of its size."""


@dataclass(frozen=True, slots=True)
class Policy:
    pools: dict[Kind, PoolPolicy] = field(
        default_factory=lambda: {
            "host": PoolPolicy(
                risk=0.5,
                wary_risk=0.2,
                worst_risk=0.05,
                margin=0.01,
                cold_share=0.15,
                early_share=0.35,
                guarded=True,
            ),
            "gpu": PoolPolicy(
                risk=0.1,
                wary_risk=0.02,
                worst_risk=0.02,
                margin=0.02,
                cold_share=1.0,
                early_share=0.4,
                guarded=False,
            ),
        }
    )
    unseen_growth: float = 2.0
    """How much a trial may yet grow while no trial has been seen to its end."""
    plateau_factor: float = 4.0
    """How much a trial may yet grow that has levelled off before its first report."""
    overrun_factor: float = 1.5
    """How much further a trial is expected to go that has outgrown its estimate."""
    warm_share: float = 0.06
    """The share of the room that actors may hold while they wait for no set time."""
    cold_warm_share: float = 0.12
    """The same before any trial's length is known, when none can be started just in time."""
    most_waiting: int = 3
    """How many actors may wait for no set time, once trials' lengths are known."""
    reused_share: float = 0.85
    """For short trials, reused actors are as many as would fill this share at the mean size."""
    brief_overlap: float = 0.2
    """The share of all brief peaks together that has room at once. The largest always has."""
    tolerated_waste: float = 0.02
    """Once evictions have cost this share of all work, margins are those for long trials."""
    trust: float = 0.5
    """The share of what earlier trials will give back that a trial's doubt may count on."""
    pace: float = 1.05
    """Large trials are taken at this multiple of an even pace, so that none is left for last."""
    lead: float = 1.3
    """How many start-up times before its room an actor is asked for."""
    starts_per_core: float = 2.0
    plenty_share: float = 0.2
    """Starts are not paced where an actor for each CPU would hold less than this share."""
    large_share: float = 0.45
    """Room stands empty for the next in line at once if it needs this share of a pool."""
    small_overtakes: int = 4
    """For a smaller one, only after this many have passed it."""
    read_ahead: int = 256
    suggestions_ahead: int = 2
    overtakes: int = 64
    """How many trials may pass the next in line before it gets strict precedence."""
    failures_before_alone: int = 2
    """Two failures in company show that its size is not to be guessed."""
    near_share: float = 0.75
    """A failure below this share of the room may be someone's doing that no reading caught."""
    most_strikes: int = 4
    """Failures with the whole pool after which a trial is too large, however far short it fell."""
    most_lone_failures: int = 10
    """Ends the reruns of a trial whose room is taken each time by something outside the sweep."""
    decline_risk: float = 0.01
    """The accepted chance that a config is declined that would have fitted."""
