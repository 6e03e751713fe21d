"""Every threshold of the five rules, each with its reason."""

import math
from dataclasses import dataclass

from tune_headroom.units import MiB


@dataclass(frozen=True, slots=True)
class PoolPolicy:
    """All that tells a host from a card."""

    guarded: bool
    """Growth can be held here, so memory that a trial needs only later may be lent."""
    risk: float
    """That a trial outgrows its expected peak, where that shows at once and so costs little."""
    late_risk: float
    """The same where it may show late."""
    cold_share: float
    """Of the room, for a trial of which nothing is known."""
    plateau_s: float = math.inf
    """A level that lasts so long shows a size. On a card it may be a bare CUDA context."""


@dataclass(frozen=True, slots=True)
class Policy:
    host: PoolPolicy = PoolPolicy(
        guarded=True, risk=0.5, late_risk=0.5, cold_share=0.15, plateau_s=0.5
    )
    guarded_card: PoolPolicy = PoolPolicy(guarded=True, risk=0.5, late_risk=0.5, cold_share=1.0)
    card: PoolPolicy = PoolPolicy(guarded=False, risk=0.1, late_risk=0.02, cold_share=1.0)

    # Forecast
    upper_risk: float = 0.3
    """That a trial outgrows its upper peak too. The guard then has to hold or evict."""
    noise: float = 0.01
    """Two runs of one config differ by about this share."""
    few_trials: int = 6
    """With fewer results than this, the fit's margin can exceed any pool."""
    early_share: float = 0.35
    """Of the room. It bounds that margin, so that trials do not all run alone."""
    unseen_growth: float = 2.0
    """While no trial has ended, each may yet grow by this factor, as when it first validates."""
    startup_growth: float = 16.0
    """The same at its first plateau or report. Each further one leaves less to come."""
    settled_s: float = 45 * 60.0
    """A trial that has been level for so long has shown its size, though it has not reported."""
    at_work_s: float = 30.0
    """The same while it keeps a card at work. Measured jobs had reached their size by then."""
    overrun: float = 1.5
    """How much further a trial is taken to go that has outgrown its forecast, or has failed."""
    card_context: int = 768 * MiB
    """A process that holds no more on a card may have done nothing there but make its context."""

    # Admit
    lead: float = 1.3
    """An actor is asked for this many start-up times before its room, as start-ups vary."""
    early_actors: int = 3
    """So many may wait for a turn that cannot be foreseen. Each takes a slot and some memory."""
    starts_per_core: float = 2.0
    """Actors that start together are all late, and hold memory meanwhile."""
    read_ahead: int = 64
    """Trials that a round looks at. More pack no better, and cost the driver time."""
    suggestions_ahead: int = 2
    """A searcher that learns is asked no earlier, so that it sees results first."""
    settling_s: float = 1.0
    """An idle actor has given back by then what it will, and a reading has shown it."""
    passed_suggestions: int = 4
    """While fewer of its trials wait for more room than there is, it is asked for one that fits."""
    patience_s: float = 30.0
    """After so long, what was expected soon is no longer waited for."""

    # Guard
    hold_level: float = 1 / 2
    """Of the reserve. Trials are held at this headroom, and let go at the whole reserve."""
    evict_level: float = 1 / 8
    """Of the reserve. What is left must last until a victim's memory is back."""
    reaction_s: float = 0.06
    """From one look at the memory until a signal sent after the next has taken effect."""
    moment: int = 32 * MiB
    """What a trial can take in that time."""
    suspension_s: float = 8.0
    """Ray takes a worker for dead that is silent much longer, so each then gets a moment to run."""
    leeway: float = 1.25
    """A card's trial may hold this much more than it asked for, so that it seldom has to ask."""
    surprise_growth: float = 4.0
    """Room is kept for this much more while a trial rises as none has yet, as in an evaluation."""
    sharing_loss: float = 0.03
    """Of a card's steps. If fewer trials lose no more than this, each result comes sooner."""

    # Recover
    failures_before_alone: int = 2
    """Two failures in company show that a trial's size is not to be guessed."""
    near_share: float = 0.75
    """A failure below this share of the room may be someone's doing that no reading caught."""
    most_strikes: int = 4
    """Failures with the whole pool after which a trial is too large, however far short it fell."""
    most_lone_failures: int = 10
    """Ends the reruns of a trial whose room is taken each time by something outside the sweep."""
    decline_risk: float = 0.01
    """That a config is declined that would have fitted."""
