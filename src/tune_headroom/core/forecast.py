"""The Forecast rule: what an attempt will need of a pool.

It is stacked from a prior, the fit on the config, the trial's own course and a floor from its
failures. Until one trial has been seen to its end, any may yet grow.
"""

from typing import NamedTuple

from tune_headroom.core.knowledge import Knowledge, Lesson
from tune_headroom.core.pool import Pool
from tune_headroom.core.readings import Kind
from tune_headroom.core.state import Attempt, Forecast, Ticket
from tune_headroom.estimate.growth import STAGES
from tune_headroom.units import MiB


class _Projection(NamedTuple):
    """A trial's peak by its own course."""

    expected: int
    upper: int
    is_sure: bool


def before_start(
    ticket: Ticket, kind: Kind, usable: int, knowledge: Knowledge, first_sizes: int = 0
) -> Forecast:
    """`first_sizes` is what the largest running trial seems to need, while nothing is fitted."""
    policy, sizes, record = knowledge.policy, knowledge.sizes[kind], ticket.record
    early = int(usable * policy.early_share)
    if (fitted := sizes.fitted(ticket)) is None:
        expected, upper = first_sizes or int(usable * sizes.pool_policy.cold_share), early
    else:
        expected, upper = int(fitted.expected * (1 + policy.noise)), fitted.upper
        if sizes.estimator.evidence < policy.few_trials:
            most = max(early, int(policy.unseen_growth * fitted.median))
            if sizes.pool_policy.guarded and sizes.estimator.evidence:
                # Trying costs less than waiting on so few results.
                most = min(most, max(early, sizes.largest))
            expected, upper = min(expected, most), min(upper, most)
    floor = max(usable, record.floors.get(kind, 0)) if kind in record.alone else 0
    expected = max(expected, floor, record.retry_claims.get(kind, 0))
    duration = knowledge.durations.duration(ticket)
    # Until a trial's whole course is known, it is taken to rest as the running ones do.
    rests = fitted and sizes.usual_share < 1 and not (sizes.growth.completed or record.failures)
    usual = int(expected * sizes.usual_share) if rests else 0
    return Forecast(expected, max(upper, expected), duration, 0, usual, sizes.parked_share)


def while_running(attempt: Attempt, pool: Pool, knowledge: Knowledge) -> Forecast:
    kind, usable = pool.kind, pool.usable()
    remaining = knowledge.durations.remaining(attempt)
    held, trace = attempt.node.used_by(attempt.worker, pool), attempt.course.traces.get(kind)
    sizes, own = knowledge.sizes[kind], _project(attempt, kind, knowledge) if trace else None
    if own and own.is_sure and sizes.growth.completed:
        prior = Forecast(0, 0)
    else:
        prior = before_start(attempt.ticket, kind, usable, knowledge)
        if sizes.fitted(attempt.ticket) is None or trace is None:
            prior = attempt.forecasts.get(kind, prior)._replace(usual=0)
    expected, upper, usual, parked_share = prior.expected, prior.upper, 0, sizes.parked_share
    if trace is not None:
        expected, upper = _with_own_course(attempt, kind, own, prior, usable, knowledge)
        usual = trace.usual if trace.is_steady else prior.usual and max(prior.usual, held)
    if kind == "gpu" and trace is not None and (card := attempt.course.card):
        usual = min(card.usual, trace.peak)
        held = min(held, usual if usual and card.stepping else trace.peak)
        parked_share = min(card.parked / usual, 1.0) if usual else parked_share
    floor = attempt.ticket.record.floors.get(kind, 0)
    expected = max(min(expected, usable), attempt.course.peak(kind), held, floor)
    upper = max(min(upper, usable), expected)
    return Forecast(expected, upper, remaining, held, min(usual, expected), parked_share)


def _with_own_course(
    attempt: Attempt,
    kind: Kind,
    own: _Projection | None,
    prior: Forecast,
    usable: int,
    knowledge: Knowledge,
) -> tuple[int, int]:
    policy, sizes = knowledge.policy, knowledge.sizes[kind]
    guarded, trace = sizes.pool_policy.guarded, attempt.course.traces[kind]
    if own is not None and own.is_sure:
        expected, upper = own.expected if guarded else own.upper, own.upper
        expected = int(expected * (1 + policy.noise))
    elif sizes.fitted(attempt.ticket) is not None:
        expected, upper = prior.expected, prior.upper
        if own is not None:
            expected, upper = min(expected, own.upper), min(upper, own.upper)
        if trace.peak > expected and not trace.steady_reports:
            upper = max(upper, trace.scaled(policy.overrun))
    elif has_shown_a_size(attempt, kind, knowledge):
        share = sizes.pool_policy.cold_share if guarded else policy.early_share
        shown = attempt.course.reports or (1 + trace.plateaus) ** 2
        factor = max(policy.startup_growth / shown, policy.unseen_growth)
        expected = min(int(usable * share), trace.scaled(factor))
        expected, upper = (expected if guarded else int(usable * share)), prior.upper
    else:
        expected, upper = prior.expected, prior.upper
    if not sizes.growth.completed:
        # One that peaks now and then has shown some of that already.
        upper = max(upper, trace.scaled(policy.unseen_growth, trace.usual * trace.is_steady))
        if not guarded and not (own and own.is_sure):
            expected = max(expected, trace.scaled(policy.unseen_growth))
    return expected, upper


def has_shown_a_size(attempt: Attempt, kind: Kind, knowledge: Knowledge) -> bool:
    trace, least = attempt.course.traces.get(kind), knowledge.sizes[kind].pool_policy.plateau_s
    if trace is None:
        return False
    return bool(attempt.course.reports or trace.training_since or trace.has_levelled(least))


def _project(attempt: Attempt, kind: Kind, knowledge: Knowledge) -> _Projection | None:
    """None if its course so far tells nothing."""
    sizes, course = knowledge.sizes[kind], attempt.course
    trace, growth = course.traces[kind], sizes.growth
    if not growth.completed:
        # A small trial's growth may be lost in the noise, where a larger one's shows.
        credible = trace.has_shape or not sizes.seen_rising
        # First steps say nothing of slow growth, which only a guard can make up for.
        steady = trace.is_steady or (trace.trains_steadily and sizes.pool_policy.guarded)
        steady |= trace.has_levelled(knowledge.policy.settled_s) and not sizes.seen_rising
        return _Projection(trace.peak, trace.peak, True) if steady and credible else None
    if not course.reports:
        stage = _stage(attempt, kind)
        if growth.is_late or stage <= STAGES // 10 or not trace.has_levelled(0.0):
            return None
        peak = trace.scaled(1 / growth.peak[stage - 1])
        return _Projection(peak, peak, True)
    factors, scale = growth.after_reports(course.reports), trace.reported
    if not trace.steady_reports and trace.peak > 1.05 * scale(factors.high):
        return None
    typical, high = (max(scale(factor), trace.peak) for factor in (factors.typical, factors.high))
    return _Projection(typical, high, is_sure=factors.high <= 1.2 * factors.low)


def _stage(attempt: Attempt, kind: Kind) -> int:
    forecast, worked = attempt.forecasts.get(kind), attempt.course.worked
    if forecast is None or forecast.remaining is None or not worked:
        return 0
    return min(int(STAGES * worked / (worked + forecast.remaining)), STAGES - 1)


def lends(pool: Pool, knowledge: Knowledge) -> bool:
    """Another sweep counts our whole peaks, so what we lent ourselves would be its turn."""
    beside_others = pool.reading.other_sweeps or pool.reading.promised
    return knowledge.sizes[pool.kind].pool_policy.guarded and not beside_others


def needed_now(attempt: Attempt, pool: Pool, knowledge: Knowledge) -> int:
    """The part of its expected peak that is not lent."""
    sizes, forecast = knowledge.sizes[pool.kind], attempt.forecasts.get(pool.kind)
    if forecast is None or not lends(pool, knowledge):
        return attempt.expected(pool.kind)
    if forecast.usual or forecast.remaining is None:
        return int((forecast.usual or forecast.expected) * forecast.parked_share)
    base = min(knowledge.durations.base, forecast.expected)
    shares = sizes.growth.shares(parkable=forecast.parked_share < 1)
    usual = base + (forecast.expected - base) * shares[_stage(attempt, pool.kind)]
    return int(usual * forecast.parked_share)


def needed_soon(attempt: Attempt, kind: Kind, knowledge: Knowledge) -> int:
    """The part of its upper peak that trials have reached by a little later in their runs."""
    if kind not in attempt.forecasts:
        return 0
    upper = attempt.forecasts[kind].upper
    share = knowledge.sizes[kind].growth.peak[min(_stage(attempt, kind) + 1, STAGES - 1)]
    return min(max(int(upper * share), attempt.course.peak(kind)), upper)


def glimpse(attempt: Attempt, kind: Kind, knowledge: Knowledge) -> tuple[int, bool]:
    """A running trial's peak, and whether that is exact or a lower bound."""
    own = _project(attempt, kind, knowledge)
    return (own.expected, True) if own and own.is_sure else (attempt.course.peak(kind), False)


def lesson_of(attempt: Attempt, knowledge: Knowledge, *, complete: bool, failed: bool) -> Lesson:
    """A stopped, killed or growing trial gives only a lower bound."""
    course, ticket = attempt.course, attempt.ticket
    duration = None if failed else knowledge.durations.of_whole_run(attempt, complete=complete)
    length = ticket.iteration + course.reports if complete else None
    lesson = Lesson({}, {}, duration, length)
    for pool in attempt.pools:
        kind, trace = pool.kind, course.traces.get(pool.kind)
        completed = knowledge.sizes[kind].growth.completed
        value, exact = course.peak(kind), complete
        if trace is None and complete:
            value = max(course.most_charged.get(kind, 0), MiB)
        elif trace is not None and not (complete or failed):
            value, exact = glimpse(attempt, kind, knowledge)
            # Under early stopping these may be all that there is to go by for a long time.
            exact |= bool(course.reports) and not completed and trace.grew_at < course.worked / 2
        # One absurd request must not bend the fit for every other config.
        if value := max(value, min(ticket.record.floors.get(kind, 0), pool.capacity)):
            lesson.sizes[kind] = (value, exact)
        if complete and not (ticket.iteration and completed):
            lesson.curves[kind] = trace.curve(course.worked) if trace else None
    return lesson
