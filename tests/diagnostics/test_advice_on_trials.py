"""Leaks, and settings that cap a sweep."""

import pytest

from tests.core.scene import Scene
from tune_headroom.core.state import Attempt, Course, Demand, Forecast, Ticket
from tune_headroom.diagnostics.caps import on_caps
from tune_headroom.diagnostics.leaks import on_leak
from tune_headroom.estimate.growth import Trace
from tune_headroom.units import GiB, MiB


def running(trials, asked, peak=GiB):
    scene = Scene()
    scene.read(room=16 * GiB, resources={"CPU": 16, "memory": 16 * GiB}, pool={"reserve": 0})
    node = scene.ledger.nodes["n"]
    scene.ledger.knowledge.sizes["host"].growth.completed = 3
    for n in range(trials):
        ticket, forecasts = (
            Ticket(str(n), Demand(tuple(asked.items())), n, 0),
            {"host": Forecast(peak, peak)},
        )
        node.attempts[n] = Attempt(
            n, ticket, node, n, (), 0, forecasts=forecasts, course=Course(began=True)
        )
    return scene.ledger


@pytest.mark.parametrize(
    ("trials", "asked", "facts", "advice"),
    [
        (2, {"CPU": 8}, {}, 'Ask for {"cpu": 2}'),
        (2, {"CPU": 1, "memory": 8 * GiB}, {}, '{"memory": 8.00 GiB} lets 2 run at once, but 16'),
        (4, {"CPU": 1}, {"max_concurrent": 4}, "raise it to 16"),
        (16, {"CPU": 1}, {"peak": MiB}, None),
        (2, {"CPU": 8}, {"cpus_used": lambda _: 6.0}, None),
        (2, {"CPU": 8}, {"cpus_used": lambda _: None}, None),
        (2, {"CPU": 8}, {"max_concurrent": 2}, None),
        (4, {"CPU": 1}, {"max_concurrent": 4, "to_come": 2}, None),
        (4, {"CPU": 1}, {"max_concurrent": 4, "peak": 3 * GiB}, None),
    ],
)
def test_a_cap_is_named_only_if_lifting_it_would_pay(trials, asked, facts, advice):
    facts = {"max_concurrent": None, "to_come": 50, "cpus_used": lambda _: 1.1, **facts}
    message = on_caps(running(trials, asked, facts.pop("peak", GiB)), **facts)
    assert advice in message if advice else message is None


@pytest.mark.parametrize(
    ("mib_at", "leaks"),
    [
        (lambda n: 500 + 20 * n, True),
        (lambda n: 500 + n, False),
        (lambda n: 4000 * (1 - 0.8**n), False),
        (lambda n: 500 + 3000 * (n > 30), False),
    ],
)
def test_only_a_steady_and_large_rise_is_a_leak(mib_at, leaks):
    [attempt] = running(1, {"CPU": 1}).attempts()
    attempt.course.traces["host"] = trace = Trace()
    messages = []
    for attempt.course.reports in range(1, 200):
        trace.measure(attempt.course.reports, int(mib_at(attempt.course.reports) * MiB))
        trace.report(attempt.course.reports)
        messages += filter(None, [on_leak(attempt, "trial")])
    assert "by 20 MiB a report" in messages[0] if leaks else not messages
