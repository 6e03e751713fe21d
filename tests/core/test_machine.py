import pytest

from tests.core.scene import ROOM, Scene, worker
from tune_headroom.core import backfill, events
from tune_headroom.core.readings import GuardEvent
from tune_headroom.core.state import TRANSITIONS, Forecast, State
from tune_headroom.core.validation import validate
from tune_headroom.units import GiB, MiB


def started(*trials, **options):
    scene = Scene(**options)
    for trial in trials:
        scene.tell(events.Queued(trial, {}))
    scene.read()
    scene.plan()
    return scene, *map(scene.ledger.attempt, trials)


def test_an_attempt_goes_through_its_states():
    scene, attempt = started("t")
    states = [attempt.state]
    for held in (False, True, False):
        scene.read(worker(attempt, GiB, held=held))
        states.append(attempt.state)
    [told] = scene.read(worker(attempt, GiB), events=(GuardEvent("evict", 1, 1, GiB, "why"),))
    states.append(attempt.state)
    ended, verdict = scene.tell(events.Failed("t", None, "vanished"))
    names = [state.name for state in (*states, attempt.state)]
    assert names == ["ADMITTED", "RUNNING", "HELD", "RUNNING", "EVICTED", "ENDED"]
    assert (told.action, ended.outcome, verdict.action) == ("evict", "memory", "requeue")


def test_every_state_can_end_and_none_comes_back():
    assert all(State.ENDED in TRANSITIONS[state] for state in State if state is not State.ENDED)
    scene, attempt = started("t")
    scene.tell(events.Ended("t", "stopped"))
    with pytest.raises(ValueError, match="from ENDED to RUNNING"):
        attempt.move(State.RUNNING, scene.now)


def test_a_reservation_that_the_node_does_not_grant_is_given_back():
    scene, attempt = started("t")
    for state in (State.ADMITTED, State.WAITING):
        scene.read(worker(attempt, 30 * MiB, "gated", base=30 * MiB))
        assert attempt.state is state
        scene.now += 3
    assert not attempt.forecasts


def test_a_round_that_fails_half_way_leaves_no_trace_and_trials_go_on_one_by_one(monkeypatch):
    monkeypatch.setattr(backfill.Round, "_clear_the_way", lambda _: 1 / 0)
    scene = Scene()
    for trial in "abc":
        scene.tell(events.Queued(trial, {}))
    scene.read()
    fault, start = scene.tell(events.Tick())
    assert isinstance(fault.error, ZeroDivisionError)
    assert (start.trial, scene.ledger.last_lease, scene.ledger.waiting()) == ("a", 1, ["b", "c"])


def test_an_idle_actor_gives_way_to_a_hold_that_lasts_though_nothing_waits():
    scene, ended, growing = started("a", "b", reuse=True)
    scene.tell(events.Ended("a", "complete"))
    scene.tell(events.ActorFreed(ended))
    for expected in ([], [("retire", ended.worker)]):
        scene.read(worker(growing, ROOM, held=True))
        assert [(decision.action, decision.worker) for decision in scene.plan()] == expected
        scene.now += 1


def test_an_actor_at_its_gate_is_not_kept_out_by_an_idle_one_that_has_kept_its_memory():
    scene, size = Scene(reuse=True), int(0.6 * ROOM)
    for trial in "ab":
        scene.tell(events.Queued(trial, {}, hints={"host": size}))
    scene.read()
    scene.plan()
    first = scene.ledger.attempt("a")
    scene.read(kept := worker(first, size))
    scene.plan()
    scene.tell(events.Ended("a", "complete"))
    scene.tell(events.ActorFreed(first))
    scene.read(kept)
    scene.plan()
    scene.read()
    scene.plan()
    assert scene.ledger.attempt("b").admitted


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda a: a.forecasts.update(host=Forecast(2 * ROOM, 2 * ROOM)), "pool is overbooked"),
        (lambda a: a.forecasts.update(host=Forecast(2, 1)), "bad forecast"),
        (lambda a: setattr(a.node, "workers", worker(a, GiB)), "charged to nobody, or twice"),
        (lambda a: setattr(a.ticket, "attempt", None), "has no trial"),
    ],
)
def test_validation_finds_a_damaged_ledger(damage, complaint):
    scene, attempt = started("t")
    damage(attempt)
    with pytest.raises(AssertionError, match=complaint):
        validate(scene.ledger, scene.now)
